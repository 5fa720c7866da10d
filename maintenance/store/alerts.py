"""Each task's alarm, and the outbox of its alerts."""

from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import uuid4

from django.db import IntegrityError
from django.db.models import F, Max

from maintenance import models
from maintenance.rules.alerting import Alarm

from . import orm

#: Notices for one target in one claim.
_BATCH = 1000


class Stored(NamedTuple):
    alarm: Alarm = Alarm()
    version: int = 0


class Text(NamedTuple):
    title: str
    body: str
    severity: int


class Notice(NamedTuple):
    id: int
    attempts: int
    text: Text


@orm.on_own_connection
def read_alarms() -> tuple[float, dict[str, Stored]]:
    """The time, and the alarms by task."""
    rows = list(models.Alarm.objects.values_list("task", "version", *Alarm._fields))
    return orm.now(), {
        task: Stored(Alarm(frozenset(map(int, told)), *times), version)
        for task, version, told, *times in rows
    }


@orm.on_own_connection
def replace_alarm(
    task: str, version: int, alarm: Alarm, text: Text | None, targets: Collection[str]
) -> bool:
    """Store the alarm and post `text`, or return False if another sweeper has got there first."""
    told = "".join(map(str, sorted(alarm.told)))
    fields = {**alarm._asdict(), "told": told, "version": version + 1}
    try:
        with orm.atomic():
            if not version:
                models.Alarm.objects.bulk_create([models.Alarm(task=task, **fields)])
            elif not models.Alarm.objects.filter(task=task, version=version).update(**fields):
                return False
            if text:
                notice = {**text._asdict(), "created_at": orm.now(), "due_at": 0, "attempts": 0}
                models.Notice.objects.bulk_create(
                    models.Notice(target=target, **notice) for target in targets
                )
    except IntegrityError:
        return False
    return True


@orm.on_own_connection
def due_targets() -> set[str]:
    """The targets to send to. A notice that is claimed, or awaits a retry, holds back the rest."""
    targets = models.Notice.objects.values("target").annotate(last_due_at=Max("due_at"))
    return {row["target"] for row in targets.filter(last_due_at__lte=orm.now())}


@orm.on_own_connection
def claim(target: str, seconds: float) -> list[Notice]:
    """The target's notices, oldest first. No other sweeper gets them for `seconds`."""
    token, now, notices = uuid4().hex, orm.now(), models.Notice.objects.order_by("id")
    due = dict(notices.filter(target=target).values_list("id", "due_at")[:_BATCH])
    if due and max(due.values()) <= now:
        unclaimed = notices.filter(id__in=due, due_at__lte=now)
        unclaimed.update(claim=token, due_at=now + seconds, attempts=F("attempts") + 1)
    rows = notices.filter(claim=token).values_list("id", "attempts", *Text._fields)
    return [Notice(notice_id, attempts, Text(*text)) for notice_id, attempts, *text in rows]


@orm.on_own_connection
def settle(sent: Sequence[Notice], unsent: Sequence[Notice], retry_after: float) -> None:
    notices = models.Notice.objects
    with orm.atomic():
        notices.filter(id__in=[notice.id for notice in sent]).delete()
        notices.filter(id__in=[n.id for n in unsent]).update(due_at=orm.now() + retry_after)
