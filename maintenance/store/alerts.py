"""Each task's alarm, and the outbox of its alerts."""

from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import uuid4

from maintenance.rules.alerting import Alarm

from . import database
from .session import Session, marks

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


def read_alarms() -> tuple[float, dict[str, Stored]]:
    """The time, and the alarms by task."""

    def read(session: Session) -> tuple[float, dict[str, Stored]]:
        rows = session.select(
            "SELECT task, version, told, raised_at, good_since, calm_seconds FROM maintenance_alarm"
        )
        return session.now(), {
            task: Stored(Alarm(frozenset(map(int, told)), *times), version)
            for task, version, told, *times in rows
        }

    return database.main.run(read)


def replace_alarm(
    task: str, version: int, alarm: Alarm, text: Text | None, targets: Collection[str]
) -> bool:
    """Store the alarm and post `text`, or return False if another sweeper has got there first."""
    columns = {**alarm._asdict(), "told": "".join(map(str, sorted(alarm.told)))}
    assignments = ", ".join(f"{name} = %s" for name in columns)

    def work(session: Session) -> bool:
        with session.transaction():
            if not version:
                row = {"task": task, "version": 0, **columns}
                session.upsert("maintenance_alarm", "task", [row], ())
            won = session.changed(
                f"UPDATE maintenance_alarm SET version = version + 1, {assignments} "
                "WHERE task = %s AND version = %s",
                *(*columns.values(), task, version),
            )
            if won and text:
                fresh = {"created_at": session.now(), "due_at": 0, "attempts": 0, "claim": ""}
                notices = [{"target": target, **text._asdict(), **fresh} for target in targets]
                session.insert("maintenance_notice", notices)
        return won > 0

    return database.main.run(work)


def due_targets() -> set[str]:
    """A notice that is claimed, or waits for a retry, holds back those behind it."""

    def read(session: Session) -> set[str]:
        sql = "SELECT target FROM maintenance_notice GROUP BY target HAVING MAX(due_at) <= %s"
        return {target for (target,) in session.select(sql, session.now())}

    return database.main.run(read)


def claim(target: str, seconds: float) -> list[Notice]:
    """The target's notices, oldest first. No other sweeper gets them for `seconds`."""
    token = uuid4().hex

    def work(session: Session) -> list[Notice]:
        now = session.now()
        oldest = f"FROM maintenance_notice WHERE target = %s ORDER BY id LIMIT {_BATCH}"
        due = dict(session.select(f"SELECT id, due_at {oldest}", target))
        if due and max(due.values()) <= now:
            session.write(
                "UPDATE maintenance_notice SET claim = %s, due_at = %s, attempts = attempts + 1 "
                f"WHERE id IN ({marks(due)}) AND due_at <= %s",
                *(token, now + seconds, *due, now),
            )
        rows = session.select(
            "SELECT id, attempts, title, body, severity FROM maintenance_notice "
            "WHERE claim = %s ORDER BY id",
            token,
        )
        return [Notice(notice_id, attempts, Text(*text)) for notice_id, attempts, *text in rows]

    return database.main.run(work)


def settle(sent: Sequence[Notice], unsent: Sequence[Notice], retry_after: float) -> None:
    def work(session: Session) -> None:
        session.delete("maintenance_notice", "id", [notice.id for notice in sent])
        if unsent:
            session.write(
                f"UPDATE maintenance_notice SET due_at = %s WHERE id IN ({marks(unsent)})",
                session.now() + retry_after,
                *(notice.id for notice in unsent),
            )
        session.flush()

    database.main.run(work)
