"""Parked messages on their way back to Celery, and what became of each attempt to send one."""

from collections.abc import Callable, Collection, Sequence

from maintenance.rules import endings, streaks
from maintenance.rules.calls import Call
from maintenance.rules.decision import Decision, Effects
from maintenance.rules.limits import REDELIVERY_SECONDS
from maintenance.rules.records import Block, Reason, StreakEnd
from maintenance.rules.stages import WAITING, Dropped, Stage

from . import database
from .hand_overs import HandOver, messages_query
from .session import Session, marks
from .sweeping import in_batches
from .transactions import StoredMessage, Transaction, decide

_POSTPONED_SECONDS = 300
_SENDABLE = WAITING - {Stage.RESTORED, Stage.EXPIRED}


def messages(call_ids: Collection[str], effects: Effects | None = None) -> dict[str, StoredMessage]:
    """Read after the decision: a process frozen while receiving this much would keep its locks."""
    rows = effects.messages if isinstance(effects, HandOver) else []
    if unread := set(call_ids) - {row[0] for row in rows}:
        rows = rows + database.main.run(lambda session: session.rows(messages_query(unread)))
    return {row[0]: StoredMessage(row[1], row[2], bytes(row[3]), row[4]) for row in rows}


def resend_soon(call_ids: Collection[str], effects_to: Callable[[Effects], object]) -> None:
    def event(tx: Transaction) -> None:
        for call in tx.decision.calls.among(call_ids):
            if call.wake.wake_at is not None:
                call.wake = call.wake._replace(wake_at=tx.decision.now + 1, wakes=0)

    decide(event, effects_to=effects_to)


def postpone(
    call_ids: Collection[str], reason: Reason, effects_to: Callable[[Effects], object] | None = None
) -> None:
    """Undeliverable calls sleep, blocking nobody: a deploy may yet bring what they lack."""

    def event(tx: Transaction) -> None:
        for call in tx.decision.calls.among(call_ids):
            if call.stage in _SENDABLE:
                endings.put_to_sleep(tx.decision, call, Block(reason), _POSTPONED_SECONDS)

    decide(event, effects_to=effects_to)


def leave_to_broker(call_ids: Sequence[str]) -> None:
    """These calls are the broker's again, so a wake would run them a second time."""

    def event(decision: Decision, calls: list[Call]) -> None:
        parked = [call for call in calls if call.stage not in (Stage.RUNNING, Stage.DROPPED)]
        for call in parked:
            decision.calls.remove(call)
        for task in {call.task for call in parked}:
            streaks.close(decision, task, StreakEnd.FORGOTTEN)

    in_batches(call_ids, event)


def discard(calls: Collection[Call]) -> set[str]:
    """Be done with dropped calls. Returns the ids of those that no other process got to first.

    A cancelled call keeps its row for a while, in case its message is redelivered.
    """
    ids = [call.id for call in calls]
    cancelled = {c.id for c in calls if c.state in {Dropped(how) for how in StreakEnd}}

    def work(session: Session) -> set[str]:
        # Only these rows are locked, since a dropped call is in no queue.
        with session.transaction():
            locked = session.select(
                f"SELECT id FROM maintenance_call WHERE id IN ({marks(ids)}) "
                f"AND stage = '{Stage.DROPPED}' AND has_message{session.dialect.row_lock}",
                *ids,
            )
            dropped = {call_id for (call_id,) in locked}
            session.delete("maintenance_message", "call_id", dropped)
            session.delete("maintenance_call", "id", dropped - cancelled)
            if remembered := dropped & cancelled:
                until = f"{session.dialect.clock} + {REDELIVERY_SECONDS}"
                session.write(
                    "UPDATE maintenance_call SET has_message = %s, wake_at = NULL, "
                    "deferred_since = NULL, waiting_since = NULL, "
                    f"expires_at = {until}, due_at = {until} WHERE id IN ({marks(remembered)})",
                    *(False, *remembered),
                )
            # Kept across attempts, in case the reply to the commit is lost.
            won.update(dropped)
        return won

    won: set[str] = set()
    return database.main.run(work) if ids else won
