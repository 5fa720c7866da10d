"""What the store knows about beat's schedules, read without any lock."""

from collections.abc import Collection

from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Exists, OuterRef, Q

from maintenance import models
from maintenance.rules.jobs import JobKind
from maintenance.rules.schedules import ScheduleState

from . import database, orm
from .schedule_rows import COLUMNS


@orm.on_project_connection
def read(
    tasks: Collection[str] | None = None, names: Collection[str] = ()
) -> dict[str, ScheduleState]:
    """By name: the states of all schedules, or of those with one of these tasks or names."""
    rows = models.ScheduleState.objects.all()
    if tasks is not None:
        rows = rows.filter(Q(task__in=tasks) | Q(name__in=names))
    return {row[0]: ScheduleState._make(row) for row in rows.values_list(*COLUMNS)}


@orm.on_project_connection
def now() -> float:
    return orm.now()


@orm.on_project_connection
def is_tracked(name: str) -> bool:
    return models.ScheduleState.objects.filter(name=name, timing__isnull=False).exists()


@orm.on_project_connection
def disabled() -> dict[str, str]:
    off = models.ScheduleState.objects.filter(off_at__isnull=False, row_id__isnull=False)
    return dict(off.values_list("name", "task"))


@orm.on_project_connection
def without_a_job_state() -> set[str]:
    """The names of enabled schedules whose job a call sent by hand would not find."""
    job_state = models.JobState.objects.filter(id=OuterRef("job_id"))
    on = models.ScheduleState.objects.filter(off_at=None, job_kind=JobKind.SCHEDULED)
    return set(on.filter(~Exists(job_state)).values_list("name", flat=True))


@orm.on_project_connection
def registered_tasks() -> set[str]:
    return set(models.Task.objects.values_list("name", flat=True))


@orm.on_project_connection
def unguarded_tasks() -> set[str]:
    return set(models.UnguardedTask.objects.values_list("name", flat=True))


@orm.on_project_connection
def last_swept_at() -> float:
    """When a worker last reconciled the schedules, to within that step's period, or 0."""
    step = models.PeriodicStep.objects.filter(name="schedules").first()
    return step.due_at if step else 0


@orm.on_project_connection
def last_migrated_at() -> float:
    """When a migration of any app was last applied to the lease database, or 0."""
    recorder = MigrationRecorder(database.django_connection())
    last = recorder.migration_qs.order_by("applied").last() if recorder.has_table() else None
    return last.applied.timestamp() if last else 0
