"""A schedule's stored state, as decisions read and write it."""

from collections.abc import Collection

from maintenance.rules.calls import Call
from maintenance.rules.schedules import ScheduleState

from .rows import column_value
from .session import Session, marks

TABLE = "maintenance_schedulestate"
#: CALL is a reserved word in MySQL.
COLUMNS = tuple(f"{f}_digest" if f in ("call", "route") else f for f in ScheduleState._fields)
_SET_BY_A_TICK = ("arrived_at", "first_due_at", "due_by", "job_id", "job_kind", "job_name")


def read(session: Session, names: Collection[str]) -> dict[str, ScheduleState]:
    sql = f"SELECT {', '.join(COLUMNS)} FROM {TABLE} WHERE name IN ({marks(names)})"
    return {row[0]: ScheduleState._make(row) for row in session.select(sql, *names)}


def write(session: Session, states: Collection[ScheduleState], update: Collection[str]) -> None:
    rows = [dict(zip(COLUMNS, map(column_value, state), strict=True)) for state in states]
    session.upsert(TABLE, "name", rows, update)


def note_tick(session: Session, tick: Call, now: float) -> None:
    """The tick's job is the schedule's, even if a header was added to it on the way."""
    job_id, kind, name = tick.job
    state = ScheduleState(
        tick.origin.schedule, tick.task, job_id=job_id, job_kind=kind, job_name=name, arrived_at=now
    )
    write(session, [state], _SET_BY_A_TICK)


def settle(session: Session, now: float, column: str, values: Collection[str]) -> None:
    """The schedules with one of these values in that column owe nothing from before now."""
    if values:
        session.write(
            f"UPDATE {TABLE} SET settled_at = %s, first_due_at = NULL, due_by = NULL "
            f"WHERE {column} IN ({marks(values)})",
            *(now, *values),
        )
