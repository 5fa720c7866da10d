"""What the store keeps about beat's schedules."""

from collections.abc import Collection

from django.db.migrations.recorder import MigrationRecorder

from maintenance.models import Deferral, PeriodicStep, Schedule, Task
from maintenance.rules import streaks
from maintenance.rules.calls import Kind
from maintenance.rules.records import StreakEnd
from maintenance.rules.schedules import DISABLED, ScheduleState

from . import database, orm
from .rows import UNSTARTED_STAGES
from .transactions import decide

# Not those that have stepped aside: disabling a schedule does not stop work under way.
_PARKED_TICKS = (
    f"maintenance_call WHERE kind = '{Kind.TICK}' AND schedule <> '' "
    f"AND stage IN ({UNSTARTED_STAGES}) AND NOT yielded"
)


@orm.on_project_connection
def read(tasks: Collection[str] | None = None) -> tuple[float, dict[str, ScheduleState]]:
    """The time, and the states of these tasks' schedules, or of all, by name."""
    rows = Schedule.objects.all() if tasks is None else Schedule.objects.filter(task__in=tasks)
    states = {row[0]: ScheduleState(*row) for row in rows.values_list(*ScheduleState._fields)}
    return orm.now(), states


@orm.on_project_connection
def is_tracked(name: str) -> bool:
    return Schedule.objects.filter(name=name, timing__isnull=False).exists()


@orm.on_project_connection
def disabled() -> set[tuple[str, str]]:
    return set(Schedule.objects.filter(timing=DISABLED).values_list("task", "name"))


@orm.on_project_connection
def registered_tasks() -> set[str]:
    return set(Task.objects.values_list("name", flat=True))


@orm.on_project_connection
def known_tasks() -> set[str]:
    return registered_tasks() | set(Schedule.objects.values_list("task", flat=True).distinct())


@orm.on_project_connection
def tasks_in_a_streak() -> set[str]:
    return set(Deferral.objects.values_list("task_name", flat=True))


@orm.on_project_connection
def last_swept_at() -> float:
    """When a worker last reconciled the schedules, to within that step's period, or 0."""
    step = PeriodicStep.objects.filter(name="schedules").first()
    return step.due_at if step else 0


@orm.on_project_connection
def last_migrated_at() -> float:
    """When a migration of any app was last applied to the lease database, or 0."""
    recorder = MigrationRecorder(database.django_connection())
    last = recorder.migration_qs.order_by("applied").last() if recorder.has_table() else None
    return last.applied.timestamp() if last else 0


@orm.on_own_connection
def save(states: list[ScheduleState], deleted: list[ScheduleState]) -> None:
    """`arrived_at` is written only for a new row: after that, arriving ticks set it."""
    names_its_key = database.django_connection().features.supports_update_conflicts_with_target
    with orm.atomic():
        Schedule.objects.filter(name__in=[state.name for state in deleted]).delete()
        Schedule.objects.bulk_create(
            # In one order, so that two processes that save at once cannot deadlock.
            [Schedule(**state._asdict()) for state in sorted(states, key=lambda s: s.name)],
            update_conflicts=True,
            update_fields=["task", "timing", "watched_since"],
            unique_fields=["name"] if names_its_key else None,
        )


def parked_ticks() -> dict[tuple[str, str], list[str]]:
    """Call ids by task and schedule."""
    sql = f"SELECT task, schedule, id FROM {_PARKED_TICKS}"
    ticks: dict[tuple[str, str], list[str]] = {}
    for task, schedule, call_id in database.main.run(lambda s: s.select(sql)):
        ticks.setdefault((task, schedule), []).append(call_id)
    return ticks


def rename_ticks(old: ScheduleState, name: str) -> None:
    sql = "UPDATE maintenance_call SET schedule = %s WHERE task = %s AND schedule = %s"
    database.main.run(lambda session: session.changed(sql, name, old.task, old.name))


def close_streak(task: str) -> None:
    decide(lambda tx: streaks.close(tx.decision, task, StreakEnd.DISABLED))
