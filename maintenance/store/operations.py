"""An operator's changes. Each is recorded in the transaction that makes it."""

from typing import NamedTuple

from maintenance.rules import endings, streaks
from maintenance.rules.limits import storable
from maintenance.rules.records import RELEASED, Call, Pause, Scope, Stage, StreakEnd
from maintenance.rules.settling import lose

from . import database
from .reading import WAITING_STAGES
from .rows import JOB_STATE_COLUMNS, job_state_from
from .session import Session
from .transactions import Decided, Transaction, decide


class Operator(NamedTuple):
    actor: str
    reason: str


def note(
    session: Session, by: Operator, verb: str, scope: Scope, name: str, detail: str = ""
) -> None:
    row = {"done_at": session.now(), "verb": verb, "scope": str(scope), "name": name}
    who = {"detail": detail, "actor": storable(by.actor), "reason": by.reason}
    session.insert("maintenance_action", [{**row, **who}])


def record(by: Operator, verb: str, scope: Scope, name: str, detail: str = "") -> None:
    def work(session: Session) -> None:
        note(session, by, verb, scope, name, detail)
        session.flush()

    database.main.run(work)


def pause(scope: Scope, name: str, seconds: float, by: Operator, detail: str) -> Decided[Pause]:
    """Takes the place of a pause of the same thing, so its end can be moved either way."""

    def work(tx: Transaction) -> Pause:
        now = tx.decision.now
        new = Pause(str(scope), name, now, now + seconds, by.reason, storable(by.actor))
        _end_pauses(tx, scope, name)
        tx.session.insert("maintenance_pause", [new._asdict()])
        note(tx.session, by, "pause", scope, name, detail)
        return new

    return decide(work)


def resume(scope: Scope, name: str, by: Operator) -> Decided[bool]:
    def work(tx: Transaction) -> bool:
        if not any((pause.scope, pause.name) == (scope, name) for pause in tx.decision.pauses):
            return False
        _end_pauses(tx, scope, name)
        note(tx.session, by, "resume", scope, name)
        return True

    return decide(work)


def release(lease: str, fence: int, by: Operator) -> Decided[Call | None]:
    """End the hold with this fence. The value is None if the lease has no such holder any more."""

    def work(tx: Transaction) -> Call | None:
        for call in tx.decision.claims(lease):
            if call.stage == Stage.RUNNING and call.turn == fence:
                held = tx.decision.stored_calls[call.id]
                lose(tx.decision, call, RELEASED)
                detail = f"hold {fence} of {call.task} on {call.host}"
                note(tx.session, by, "release", Scope.LEASE, lease, detail)
                return held
        return None

    return decide(work)


def waiting_calls(task: str) -> list[str]:
    sql = (
        "SELECT id FROM maintenance_call WHERE task = %s "
        f"AND stage IN ({WAITING_STAGES}, '{Stage.STANDBY}') ORDER BY turn DESC"
    )
    return [call_id for (call_id,) in database.main.run(lambda session: session.select(sql, task))]


def forget(task: str, by: Operator, detail: str) -> Decided[None]:
    """Remove what is known of a task, its history aside. A live hold is left to end by itself."""

    def work(tx: Transaction) -> None:
        decision = tx.decision
        calls = decision.adopt(tx.reader.where("c.task = %s AND c.stage <> 'dropped'", task))
        for call in calls:
            if call.hold_expired(decision.now):
                call.rerun = False
                lose(decision, call, "expired")
        endings.cancel(
            decision, [call for call in calls if call.id in decision.calls], StreakEnd.FORGOTTEN
        )
        if streak := decision.streak(task):
            streaks.end(decision, streak, StreakEnd.FORGOTTEN)
        decision.clear_job_states(task)
        tx.session.delete("maintenance_task", "name", [task])
        tx.session.delete("maintenance_schedule", "task", [task])
        note(tx.session, by, "forget", Scope.TASK, task, detail)

    return decide(work)


def forget_lease(task: str, lease: str, by: Operator) -> Decided[int]:
    """Clear what is on record against the task's lease sets with this lease. No call is dropped."""

    def work(tx: Transaction) -> int:
        decision = tx.decision
        sql = f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE task = %s"
        job_states = map(job_state_from, tx.session.select(sql, task))
        cleared = {job_state.lease_set for job_state in job_states if lease in job_state.lease_set}
        decision.job_states.update(dict.fromkeys((task, lease_set) for lease_set in cleared))
        for place in decision.adopt(
            tx.reader.where(f"c.task = %s AND c.stage = '{Stage.EXPIRED}'", task)
        ):
            if lease in place.lease_set:
                decision.remove(place)
                cleared.add(place.lease_set)
        if cleared:
            streaks.close(decision, task, StreakEnd.FORGOTTEN)
            note(tx.session, by, "forget", Scope.TASK, task, f"only on lease {lease}")
        return len(cleared)

    return decide(work)


def _end_pauses(tx: Transaction, scope: Scope, name: str) -> None:
    now = tx.decision.now
    tx.session.write(
        "UPDATE maintenance_pause SET ends_at = %s WHERE scope = %s AND name = %s AND ends_at > %s",
        *(now, str(scope), name, now),
    )
    # Who is eligible has changed, so every queue is due another look.
    queued = f"stage IN ('{Stage.READY}', '{Stage.GRANTED}')"
    tx.session.write(f"UPDATE maintenance_call SET due_at = %s WHERE {queued}", now)
