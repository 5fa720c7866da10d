"""Lets the state of a job that nothing will send again go with its history."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from django.db.models import Exists, OuterRef, Q

from maintenance import models
from maintenance.conf import config
from maintenance.rules import streaks
from maintenance.rules.jobs import JobKind
from maintenance.rules.limits import REDELIVERY_SECONDS
from maintenance.rules.records import StreakEnd
from maintenance.rules.states import State

from . import alerts, orm
from .registry import spec_from
from .rows import JOB_STATE_COLUMNS, job_state_from
from .session import marks
from .transactions import Transaction, decide

_BATCH = 500


def age_out_jobs(scheduled_elsewhere: Collection[str] = ()) -> None:
    """Every job of the tasks in `scheduled_elsewhere` is kept: we cannot read their schedules."""
    if seen_at := _unused_jobs(scheduled_elsewhere):
        decide(partial(_delete, seen_at))


@orm.on_own_connection
def _unused_jobs(kept_tasks: Collection[str]) -> dict[str, float]:
    """By id, when each was last seen."""
    old = orm.now() - max(config().keep_history, REDELIVERY_SECONDS)
    states = models.JobState.objects.filter(seen_at__lt=old, refused_since=None)
    specs = models.Task.objects.filter(name__in=states.values("task")).values_list("name", "spec")
    timed = [name for name, spec in specs if spec_from(name, spec).options.stale_after]
    announced = models.Alarm.objects.filter(id=OuterRef("id"), told__contains=State.FAILING.value)
    on = models.ScheduleState.objects.filter(task=OuterRef("task"), off_at=None).exclude(
        timing=None
    )
    expected = on.filter(Q(job_id=OuterRef("id")) | Q(job_kind=""))
    unused = states.filter(
        Q(failed_at=None, retrying_since=None) | Exists(announced),
        ~Exists(expected),
        ~(Q(kind=JobKind.FORMAT_1) & Exists(on)),  # it may be the job of any of them
        ~Exists(models.Call.objects.filter(task=OuterRef("task"), job_id=OuterRef("id"))),
    ).exclude(task__in=[*timed, *kept_tasks])
    return dict(unused.values_list("id", "seen_at")[:_BATCH])


def _delete(seen_at: dict[str, float], tx: Transaction) -> None:
    sql = f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE id IN ({marks(seen_at)})"
    failing = defaultdict[str, list[str]](list)
    for state in map(job_state_from, tx.session.select(sql, *seen_at)):
        if state.seen_at == seen_at[state.job.id]:  # else it has come back into use
            tx.decision.changes.job_states[state.job.id] = None
            if state.failed_at or state.retrying_since:
                failing[state.task].append(state.job.id)
    for task in failing:
        streaks.close(tx.decision, task, StreakEnd.FORGOTTEN)
    if failing:
        alerts.note_cleared(tx.session, [job for jobs in failing.values() for job in jobs])
