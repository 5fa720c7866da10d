"""The decisions that no call is there to make: timers, dead processes, revokes, the outbox."""

from collections.abc import Collection
from typing import NamedTuple

from maintenance.rules import endings, streaks
from maintenance.rules.limits import REDELIVERY_SECONDS
from maintenance.rules.records import WAITING, Block, Call, Reason, Stage, StreakEnd
from maintenance.rules.settling import lose

from . import database
from .reading import CLAIMED_CALLS, WAITING_STAGES
from .session import Session, marks
from .transactions import Decided, StoredMessage, Transaction, decide

#: Calls per decision, so that none keeps the locks for long.
BATCH = 100
_POSTPONED_SECONDS = 300


class Due(NamedTuple):
    call_ids: list[str]
    chores: dict[str, bool]  # every chore that has a row, and whether it is due


def find_due(apps: Collection[str]) -> Due:
    """An idle sweeper's only statement."""

    def read(session: Session) -> Due:
        now = f"(SELECT {session.dialect.clock})"
        ours = f"COALESCE(app, '') IN ({marks(apps)})" if apps else "1 = 0"
        rows = session.select(
            "SELECT id, -1 FROM (SELECT id FROM maintenance_call "
            f"WHERE due_at <= {now} ORDER BY due_at LIMIT {BATCH}) timers "
            "UNION SELECT id, -1 FROM (SELECT id FROM maintenance_call "
            f"WHERE wake_at <= {now} AND {ours} ORDER BY wake_at LIMIT {BATCH}) outbox "
            f"UNION SELECT name, CASE WHEN due_at <= {now} THEN 1 ELSE 0 END "
            "FROM maintenance_periodicstep",
            *apps,
        )
        return Due(
            [name for name, flag in rows if flag < 0],
            {name: bool(flag) for name, flag in rows if flag >= 0},
        )

    return database.main.run(read)


def visit(call_ids: Collection[str]) -> Decided[None]:
    def work(tx: Transaction) -> None:
        for call in tx.decision.adopt(tx.reader.calls(call_ids)):
            tx.decision.touch(call)

    return decide(work)


def win_step(name: str, every: float) -> bool:
    """True for just one of the sweepers that find the chore due."""

    def work(session: Session) -> bool:
        session.upsert("maintenance_periodicstep", "name", [{"name": name, "due_at": 0}], ())
        clock = session.dialect.clock
        sql = f"UPDATE maintenance_periodicstep SET due_at = {clock} + %s"
        return session.changed(f"{sql} WHERE name = %s AND due_at <= {clock}", every, name) > 0

    return database.main.run(work)


def end_dead_holds(worker: str, pids: Collection[int]) -> Decided[None]:
    """End the holds of this worker's pool processes that are known to be dead."""

    def work(tx: Transaction) -> None:
        held = tx.reader.where(
            f"c.id IN (SELECT c.id FROM {CLAIMED_CALLS} WHERE c.stage = '{Stage.RUNNING}' "
            f"AND c.worker = %s AND c.pid IN ({marks(pids)}))",
            worker,
            *pids,
        )
        for call in tx.decision.adopt(held):
            lose(tx.decision, call, "process died")

    return decide(work)


def parked_among(task_ids: Collection[str]) -> list[str]:
    """The ids of the waiting calls that have one of these Celery ids."""
    wanted = list(task_ids)

    def read(session: Session) -> list[str]:
        return [
            call_id
            for start in range(0, len(wanted), 5000)
            for batch in [wanted[start : start + 5000]]
            for (call_id,) in session.select(
                f"SELECT id FROM maintenance_call WHERE task_id IN ({marks(batch)}) "
                f"AND stage IN ({WAITING_STAGES}, '{Stage.STANDBY}')",
                *batch,
            )
        ]

    return database.main.run(read)


def cancel(call_ids: Collection[str], how: StreakEnd) -> Decided[None]:
    return decide(
        lambda tx: endings.cancel(tx.decision, tx.decision.adopt(tx.reader.calls(call_ids)), how)
    )


def postpone(call_ids: Collection[str], reason: Reason) -> Decided[None]:
    """Undeliverable calls sleep, blocking nobody: a deploy may yet bring what they lack."""

    def work(tx: Transaction) -> None:
        for call in tx.decision.adopt(tx.reader.calls(call_ids)):
            if call.stage in WAITING:
                endings.put_to_sleep(tx.decision, call, Block(reason), _POSTPONED_SECONDS)

    return decide(work)


def hand_over(call_ids: Collection[str]) -> Decided[None]:
    """Their task is guarded no more, so their wakes have run them. Another would do so again."""

    def work(tx: Transaction) -> None:
        for call in tx.decision.adopt(tx.reader.calls(call_ids)):
            if call.stage in WAITING:
                tx.decision.remove(call)
                streaks.close(tx.decision, call.task, StreakEnd.FORGOTTEN)

    return decide(work)


def resend_soon(call_ids: Collection[str]) -> Decided[None]:
    def work(tx: Transaction) -> None:
        for call in tx.decision.adopt(tx.reader.calls(call_ids)):
            if call.wake_at is not None:
                call.wake_at, call.wakes = tx.decision.now + 1, 0

    return decide(work)


def parcels(call_ids: Collection[str]) -> dict[str, StoredMessage]:
    """Read after the decision: a process frozen while receiving this much would keep locks."""
    sql = (
        "SELECT call_id, serializer, content_type, content_encoding, body "
        f"FROM maintenance_message WHERE call_id IN ({marks(call_ids)})"
    )
    rows = database.main.run(lambda session: session.select(sql, *call_ids))
    return {row[0]: StoredMessage(row[1], row[2], row[3], bytes(row[4])) for row in rows}


def discard(calls: Collection[Call]) -> None:
    """Be done with dropped calls, whose Celery state now says why.

    One that somebody cancelled is remembered for a while, in case its message is redelivered.
    """
    cancelled = [call.id for call in calls if call.reason in set(StreakEnd)]
    superseded = [call.id for call in calls if call.id not in cancelled]

    def work(session: Session) -> None:
        # No lock: another sweeper may have done this, and the id may be in use again since.
        with session.transaction():
            sql = f"SELECT id FROM maintenance_call WHERE id IN ({marks(calls)}) AND stage = %s"
            sql += session.dialect.row_lock
            locked = session.select(sql, *cancelled, *superseded, Stage.DROPPED.value)
            dropped = {call_id for (call_id,) in locked}
            session.delete("maintenance_message", "call_id", dropped)
            session.delete("maintenance_call", "id", dropped.intersection(superseded))
            if remembered := dropped.intersection(cancelled):
                until = f"{session.dialect.clock} + {REDELIVERY_SECONDS}"
                session.write(
                    "UPDATE maintenance_call SET has_message = NULL, wake_at = NULL, "
                    f"deferred_since = NULL, expires_at = {until}, due_at = {until} "
                    f"WHERE id IN ({marks(remembered)})",
                    *remembered,
                )

    if calls:
        database.main.run(work)
