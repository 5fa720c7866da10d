"""Deletes history older than `KEEP_HISTORY`, a small batch at a time."""

import time
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Left

from maintenance import models
from maintenance.conf import config
from maintenance.rules.alerting import RELAPSE_SECONDS
from maintenance.rules.limits import REDELIVERY_SECONDS

from . import orm

BATCH = 1000
#: A worker that has to fork waits for the pass to end.
_SECONDS_PER_PASS = 1
_UNDELIVERED_SECONDS = 3 * 86400


def prune() -> None:
    stop_at = time.monotonic() + _SECONDS_PER_PASS
    for rows in _old_rows():
        while _delete_batch(rows) == BATCH and time.monotonic() < stop_at:
            time.sleep(0.01)  # let lease decisions have the connection


@orm.on_own_connection
def _old_rows() -> list[QuerySet[Any]]:
    """Job states are left to `ageing`, since deleting one can change its task's state."""
    now = orm.now()
    old = now - config().keep_history
    past_redelivery = min(old, now - REDELIVERY_SECONDS)
    calls, job_states = models.Call.objects.all(), models.JobState.objects.all()
    return [
        models.Run.objects.filter(ended_at__lt=past_redelivery),
        models.PastStreak.objects.filter(ended_at__lt=old),
        models.DroppedTick.objects.filter(dropped_at__lt=old),
        models.Action.objects.filter(done_at__lt=old),
        # Time paused does not count towards starvation, so a pause stays while such a wait lasts.
        models.Pause.objects.filter(
            ~Exists(calls.filter(waiting_since__lte=OuterRef("ends_at"))),
            ~Exists(job_states.filter(refused_since__lte=OuterRef("ends_at"))),
            ends_at__lt=old,
        ),
        models.Cursor.objects.filter(stored_at__lt=past_redelivery).exclude(
            cursor_key__in=calls.values(key=Left("id", 32))
        ),
        models.ScheduleState.objects.filter(timing=None, arrived_at__lt=past_redelivery),
        models.Alarm.objects.filter(
            Q(good_since=None) | Q(good_since__lt=now - RELAPSE_SECONDS), told=""
        ),
        models.StartLog.objects.filter(matters_until__lt=now),
        models.Notice.objects.filter(created_at__lt=now - _UNDELIVERED_SECONDS),
    ]


@orm.on_own_connection
def _delete_batch(rows: QuerySet[Any]) -> int:
    keys = list(rows.values_list("pk", flat=True)[:BATCH])
    if keys:
        with orm.atomic():
            # Filtered again, since a row may have come back into use after it was read.
            rows.filter(pk__in=keys).delete()
    return len(keys)
