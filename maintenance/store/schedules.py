"""What the store keeps about beat's schedules."""

from collections.abc import Iterable
from typing import NamedTuple

from maintenance.rules import streaks
from maintenance.rules.records import Kind, Stage, StreakEnd

from . import database
from .reading import WAITING_STAGES
from .session import Session
from .transactions import Decided, decide

DISABLED = ""
# Not those that have stepped aside: disabling a schedule does not stop work under way.
_PARKED_TICKS = (
    f"maintenance_call WHERE kind = '{Kind.TICK}' AND schedule IS NOT NULL "
    f"AND stage IN ({WAITING_STAGES}, '{Stage.STANDBY}') AND yielded IS NULL"
)


class Watch(NamedTuple):
    name: str
    task: str
    arrived_at: float | None
    timing: str | None  # a digest, or DISABLED; None if only its ticks have been seen
    watched_since: float | None


def read(task: str | None = None) -> tuple[float, dict[str, Watch]]:
    """The time, and the watches of one task or of all, by schedule name."""
    sql = f"SELECT {', '.join(Watch._fields)} FROM maintenance_schedule"

    def work(session: Session) -> tuple[float, dict[str, Watch]]:
        rows = session.select(f"{sql} WHERE task = %s", task) if task else session.select(sql)
        return session.now(), {row[0]: Watch(*row) for row in rows}

    return database.status.run(work)


def known_tasks() -> set[str]:
    return _names("SELECT name FROM maintenance_task UNION SELECT task FROM maintenance_schedule")


def parked_ticks(*, borrow: bool = False) -> dict[tuple[str, str], list[str]]:
    """Call ids by task and schedule."""
    sql = f"SELECT task, schedule, id FROM {_PARKED_TICKS}"
    ticks: dict[tuple[str, str], list[str]] = {}
    for task, schedule, call_id in database.main.run(lambda s: s.select(sql), borrow=borrow):
        ticks.setdefault((task, schedule), []).append(call_id)
    return ticks


def tasks_in_a_streak() -> set[str]:
    return _names("SELECT task_name FROM maintenance_deferral")


def save(watches: Iterable[Watch], deleted: Iterable[Watch] = ()) -> None:
    """`arrived_at` is written only for a new row: after that, the ticks own it."""
    rows = [watch._asdict() for watch in sorted(watches, key=lambda watch: watch.name)]
    names = sorted(watch.name for watch in deleted)

    def work(session: Session) -> None:
        with session.transaction():
            changing = ["task", "timing", "watched_since"]
            session.upsert("maintenance_schedule", "name", rows, changing)
            session.delete("maintenance_schedule", "name", names)

    if rows or names:
        database.main.run(work)


def rename_ticks(old: Watch, name: str) -> None:
    sql = "UPDATE maintenance_call SET schedule = %s WHERE task = %s AND schedule = %s"
    database.main.run(lambda session: session.changed(sql, name, old.task, old.name))


def close_streak(task: str) -> Decided[None]:
    return decide(lambda tx: streaks.close(tx.decision, task, StreakEnd.DISABLED))


def _names(sql: str) -> set[str]:
    return {name for (name,) in database.main.run(lambda session: session.select(sql))}
