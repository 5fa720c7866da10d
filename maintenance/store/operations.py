"""An operator's changes. Each is made and recorded once, in one transaction."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from maintenance.exceptions import StoreUnavailableError
from maintenance.rules import backlog, endings, job_states, streaks
from maintenance.rules.calls import Call
from maintenance.rules.decision import Decision
from maintenance.rules.limits import storable
from maintenance.rules.records import EXPIRED, RELEASED, Pause, Scope, StreakEnd
from maintenance.rules.stages import WAITING, Ready, Stage

from . import alerts, database, restores, schedule_rows
from .locks import Reach
from .rows import JOB_STATE_COLUMNS, UNSTARTED_STAGES, job_state_from
from .session import Session
from .sweeping import ids_where, in_batches
from .transactions import Transaction, decide

T = TypeVar("T")
REQUEUED = (WAITING | {Stage.STANDBY}) - {Stage.RESTORED}


class Operator(NamedTuple):
    actor: str
    reason: str


class Action(NamedTuple):
    by: Operator
    verb: str
    scope: Scope
    name: str


class ClearedJobs(NamedTuple):
    ids: set[str]
    late: dict[str, str]  # by job id, the name of each schedule that is overdue
    failures_only: bool


def _audited(action: Action, change: Callable[[Transaction], tuple[T, str | None]]) -> T:
    """`change` returns its value and the record's detail, which is None if it changed nothing."""
    attempts: list[tuple[float, T]] = []
    row = {"verb": action.verb, "scope": str(action.scope), "name": action.name}
    row |= {"actor": storable(action.by.actor), "reason": action.by.reason}

    def event(tx: Transaction) -> T:
        # An earlier attempt may have committed, and lost only the reply.
        for done_at, value in attempts:
            sql = "SELECT 1 FROM maintenance_action WHERE done_at = %s AND verb = %s"
            if tx.session.select(sql, done_at, action.verb):
                return value
        value, detail = change(tx)
        if detail is not None:
            now = tx.decision.now
            tx.session.insert("maintenance_action", [{**row, "done_at": now, "detail": detail}])
            attempts.append((now, value))
        return value

    try:
        # With every lock, so that no run can start unaware of a pause that has been reported.
        return decide(event, reach=Reach.EVERYTHING)
    except StoreUnavailableError:
        if not attempts:
            raise
    # A command's connection is new, so the store has not asked again whether it was done.
    return decide(event, reach=Reach.EVERYTHING)


def record(by: Operator, verb: str, scope: Scope, name: str, detail: str = "") -> None:
    _audited(Action(by, verb, scope, name), lambda _: (None, detail))


def pause(
    scope: Scope, name: str, seconds: float, by: Operator, detail: str, token: str = ""
) -> Pause:
    """A plain pause takes the place of an earlier one. One with a `token` stands on its own."""

    def change(tx: Transaction) -> tuple[Pause, str]:
        now = tx.decision.now
        new = Pause(str(scope), name, now, now + seconds, by.reason, storable(by.actor), token)
        _end_pauses(tx, scope, name, token)
        tx.session.insert("maintenance_pause", [new._asdict()])
        return new, detail

    return _audited(Action(by, "pause", scope, name), change)


def prolong(token: str, seconds: float) -> None:
    """Move the end of a program's pause, unless it is over."""

    def work(session: Session) -> None:
        clock = session.dialect.clock
        sql = f"UPDATE maintenance_pause SET ends_at = {clock} + %s"
        session.write(f"{sql} WHERE token = %s AND ends_at > {clock}", seconds, token)

    database.main.run(work)


def resume(scope: Scope, name: str, by: Operator, token: str | None = None) -> bool:
    """End every pause of this thing, or just the one with that token."""

    def change(tx: Transaction) -> tuple[bool, str | None]:
        pauses = [p for p in tx.decision.pauses if (p.scope, p.name) == (scope, name)]
        if not any(token in (None, pause.token) for pause in pauses):
            return False, None
        _end_pauses(tx, scope, name, token)
        return True, ""

    return _audited(Action(by, "resume", scope, name), change)


def release(lease: str, fence: int, by: Operator) -> Call | None:
    """End the hold with this fence. Returns None if the lease has no such holder any more."""

    def change(tx: Transaction) -> tuple[Call | None, str | None]:
        for call in tx.decision.calls.claiming(lease):
            if call.stage == Stage.RUNNING and call.hold.fence == fence:
                held = call.copy()
                endings.lose(tx.decision, call, RELEASED)
                return held, f"hold {fence} of {held.task} on {held.hold.host}"
        return None, None

    return _audited(Action(by, "release", Scope.LEASE, lease), change)


def waiting_calls(task: str) -> list[str]:
    """Last first, so that cancelling them in this order grants nothing to the next."""
    return ids_where(f"task = %s AND stage IN ({UNSTARTED_STAGES}) ORDER BY sequence DESC", task)


def forget(task: str, by: Operator, detail: str) -> None:
    """Remove what is known of a task, its history aside. A live hold is left to end by itself."""

    def change(tx: Transaction) -> tuple[None, str]:
        decision = tx.decision
        calls = decision.calls.adopt(tx.reader.where("c.task = %s AND c.stage <> 'dropped'", task))
        for call in calls:
            if call.hold_expired(decision.now):
                call.amend(rerun=False)
                endings.lose(decision, call, EXPIRED)
        endings.cancel(decision, [c for c in calls if c in decision.calls], StreakEnd.FORGOTTEN)
        if streak := decision.streaks.get(task):
            streaks.end(decision, streak, StreakEnd.FORGOTTEN)
        decision.clear_job_states(task)
        tx.session.delete("maintenance_failure", "task", [task])
        tx.session.delete("maintenance_task", "name", [task])
        # A schedule that is still on stays watched, since it goes on sending this name.
        sql = f"DELETE FROM {schedule_rows.TABLE} WHERE task = %s AND row_id IS NULL"
        tx.session.write(sql, task)
        schedule_rows.settle(tx.session, decision.now, "task", [task])
        return None, detail

    _audited(Action(by, "forget", Scope.TASK, task), change)


def forget_jobs(task: str, jobs: ClearedJobs, by: Operator, what: str) -> int:
    """Clear what is on record against these jobs, and say how many had any. No call is dropped."""

    def change(tx: Transaction) -> tuple[int, str | None]:
        cleared = _clear_jobs(tx, task, jobs)
        return cleared, f"only {what}" if cleared else None

    return _audited(Action(by, "forget", Scope.TASK, task), change)


def _clear_jobs(tx: Transaction, task: str, jobs: ClearedJobs) -> int:
    decision, cleared = tx.decision, set(jobs.late)
    sql = f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE task = %s"
    for state in map(job_state_from, tx.session.select(sql, task)):
        if state.job.id in jobs.ids and job_states.clear(decision, state, jobs.failures_only):
            cleared.add(state.job.id)
    if not jobs.failures_only:
        expired = tx.reader.where(f"c.task = %s AND c.stage = '{Stage.EXPIRED}'", task)
        for place in decision.calls.adopt(expired):
            if place.job.id in jobs.ids:
                decision.calls.remove(place)
                cleared.add(place.job.id)
    schedule_rows.settle(tx.session, decision.now, "name", list(jobs.late.values()))
    schedule_rows.settle(tx.session, decision.now, "job_id", list(jobs.late))
    if cleared:
        streaks.close(decision, task, StreakEnd.FORGOTTEN)
        alerts.note_cleared(tx.session, sorted(cleared))
    return len(cleared)


def mark_restored(by: Operator) -> None:
    def change(tx: Transaction) -> tuple[None, str]:
        restores.quarantine(*tx, sure=True)
        return None, "marked the database as restored"

    _audited(Action(by, "restored", Scope.ALL, ""), change)


def run_restored(call_ids: list[str]) -> None:
    def event(decision: Decision, calls: list[Call]) -> None:
        for call in sorted(filter(_is_restored, calls), key=lambda call: call.place.sequence):
            decision.calls.move(call, Ready(*call.place))
            backlog.file(decision, call)

    in_batches(call_ids, event)


def still_parked(call_ids: list[str]) -> list[Call]:
    """Those that `requeue` may send, in the order given."""
    calls = {call.id: call for call in decide(lambda tx: tx.reader.calls(call_ids))}
    return [calls[key] for key in call_ids if key in calls and calls[key].stage in REQUEUED]


def _is_restored(call: Call) -> bool:
    return call.stage == Stage.RESTORED


def _end_pauses(tx: Transaction, scope: Scope, name: str, token: str | None) -> None:
    now = tx.decision.now
    sql = (
        "UPDATE maintenance_pause SET ends_at = %s WHERE scope = %s AND name = %s AND ends_at > %s"
    )
    only = () if token is None else (token,)
    tx.session.write(f"{sql}{' AND token = %s' if only else ''}", now, str(scope), name, now, *only)
    # Who is eligible has changed, so every queue is due another look.
    queued = f"stage IN ('{Stage.READY}', '{Stage.GRANTED}')"
    tx.session.write(f"UPDATE maintenance_call SET due_at = %s WHERE {queued}", now)
