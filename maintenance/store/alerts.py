"""Each job's alarm, and the outbox of its alerts."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple
from uuid import uuid4

from django.db import IntegrityError
from django.db.models import F, Max

from maintenance import models
from maintenance.rules.alerting import Alarm
from maintenance.rules.jobs import Job
from maintenance.rules.records import JobState
from maintenance.rules.states import State

from . import database, orm
from .batching import batches
from .rows import names_from
from .session import Session, marks

#: Notices for one target in one claim, and rows in one statement.
_BATCH = 1000
#: The step whose `due_at` counts the changes to alarms.
_VERSION = "alarms"


class Subject(NamedTuple):
    """The job that an alarm is about."""

    id: str
    task: str
    job_name: str


class AlertState(NamedTuple):
    """What has been announced, and the failures that no review has seen."""

    now: float
    version: float
    alarms: dict[str, tuple[Subject, Alarm]]  # by job id
    of_tasks: dict[str, Alarm]  # left by release 0.1, which had one for each task
    failures: list[JobState]

    def alarm(self, job_id: str) -> Alarm:
        return self.alarms[job_id][1] if job_id in self.alarms else Alarm()


class Text(NamedTuple):
    title: str
    body: str
    severity: int
    alerts: int = 1  # more than one in a digest
    raised: int = 0  # how many of those are bad news


class Notice(NamedTuple):
    id: int
    attempts: int
    text: Text


@orm.on_own_connection
def read_state() -> AlertState:
    version = models.PeriodicStep.objects.filter(name=_VERSION).values_list("due_at", flat=True)
    stored = AlertState(orm.now(), version.first() or 0, {}, {}, [])
    rows = models.Alarm.objects.values_list(*Subject._fields, *Alarm._fields)
    for job_id, task, name, told, *rest in rows:
        # A newer release may have announced a state that this one does not know.
        alarm = Alarm(frozenset(state for state in State if state in told.split()), *rest)
        if task and job_id == task:
            stored.of_tasks[task] = alarm
        else:
            stored.alarms[job_id] = Subject(job_id, task, name), alarm
    columns = (*Job._fields, "task", "lease_set", "failed_at", "failure")
    for *job, task, leases, at, failure in models.Failure.objects.values_list(*columns):
        stored.failures.append(
            JobState(
                job=Job(*job),
                task=task,
                lease_set=names_from(leases),
                failed_at=at,
                failure=failure,
            )
        )
    return stored


@orm.on_own_connection
def store(
    seen: AlertState, alarms: Mapping[Subject, Alarm], texts: list[Text], targets: Collection[str]
) -> bool:
    """Store the alarms, post the texts, and delete the failures and task alarms of `seen`.

    Returns False, having done nothing, if the alert state has changed since it was read.
    """
    rows = [
        models.Alarm(
            **subject._asdict(), **alarm._asdict() | {"told": " ".join(sorted(alarm.told))}
        )
        for subject, alarm in alarms.items()
    ]
    steps = models.PeriodicStep.objects
    names_its_key = database.django_connection().features.supports_update_conflicts_with_target
    try:
        with orm.atomic():
            if not seen.version:
                steps.bulk_create([models.PeriodicStep(name=_VERSION, due_at=1)])
            elif not steps.filter(name=_VERSION, due_at=seen.version).update(
                due_at=seen.version + 1
            ):
                return False
            for ids in batches(list(seen.of_tasks), _BATCH):
                models.Alarm.objects.filter(id__in=ids).delete()
            models.Alarm.objects.bulk_create(
                rows,
                batch_size=_BATCH,
                update_conflicts=True,
                update_fields=["job_name", *Alarm._fields],
                unique_fields=["id"] if names_its_key else None,
            )
            posted = {"created_at": orm.now(), "due_at": 0, "attempts": 0}
            models.Notice.objects.bulk_create(
                models.Notice(target=target, **text._asdict(), **posted)
                for text in texts
                for target in targets
            )
            # A newer failure of one of these jobs goes too: it falls within the open incident.
            for ids in batches([failure.job.id for failure in seen.failures], _BATCH):
                models.Failure.objects.filter(id__in=ids).delete()
    except IntegrityError:
        return False
    return True


def note_cleared(session: Session, job_ids: Sequence[str]) -> None:
    """Within the transaction that clears the jobs, so that no review calls it a recovery."""
    session.upsert("maintenance_periodicstep", "name", [{"name": _VERSION, "due_at": 0}], ())
    session.write(
        "UPDATE maintenance_periodicstep SET due_at = due_at + 1 WHERE name = %s", _VERSION
    )
    for ids in batches(job_ids, _BATCH):
        sql = f"UPDATE maintenance_alarm SET cleared = %s WHERE id IN ({marks(ids)})"
        session.write(sql, True, *ids)
        session.delete("maintenance_failure", "id", ids)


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
