"""What the store keeps about beat's schedules."""

from collections.abc import Iterable
from typing import NamedTuple

from maintenance.rules import streaks
from maintenance.rules.records import Kind, Stage, StreakEnd

from . import lines
from .deciding import Decided, decide
from .reading import WAITING_STAGES
from .session import Session


class Watch(NamedTuple):
    name: str
    task: str
    arrived_at: float | None
    timing: str | None  # a digest; empty while disabled; None if only its ticks have been seen
    watched_since: float | None


def watch(watches: Iterable[Watch]) -> None:
    def work(session: Session) -> None:
        with session.transaction():
            rows = [entry._asdict() for entry in sorted(watches)]
            session.upsert(
                "maintenance_schedule", "name", rows, ["task", "timing", "watched_since"]
            )

    lines.main.run(work)


def unwatch(entry: Watch, *, deleted: bool) -> None:
    verb = (
        "DELETE FROM maintenance_schedule"
        if deleted
        else "UPDATE maintenance_schedule SET timing = ''"
    )
    lines.main.run(lambda session: session.changed(f"{verb} WHERE name = %s", entry.name))


def parked_ticks(entry: Watch) -> list[str]:
    """Not those that have stepped aside: disabling a schedule does not stop work under way."""
    sql = (
        f"SELECT id FROM maintenance_call WHERE task = %s AND schedule = %s AND kind = '{Kind.TICK}' "
        f"AND stage IN ({WAITING_STAGES}, '{Stage.SHADOW}') AND yielded IS NULL"
    )
    rows = lines.main.run(lambda session: session.select(sql, entry.task, entry.name))
    return [call_id for (call_id,) in rows]


def close_streak(entry: Watch) -> Decided[None]:
    return decide(lambda desk: streaks.close(desk.board, entry.task, StreakEnd.DISABLED))
