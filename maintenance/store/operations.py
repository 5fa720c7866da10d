"""An operator's changes. Each is made and recorded once, in one transaction."""

from collections.abc import Iterable
from typing import NamedTuple

from maintenance.exceptions import OperationError
from maintenance.rules import backlog, endings, job_states, premises, streaks
from maintenance.rules.calls import Call, Kind
from maintenance.rules.decision import Decision
from maintenance.rules.digests import digest
from maintenance.rules.limits import storable
from maintenance.rules.records import EXPIRED, RELEASED, JobState, Pause, Scope, StreakEnd
from maintenance.rules.stages import WAITING, Ready, Stage
from maintenance.wording import duration, plural

from . import alerts, database, restores, schedule_rows, sweeping
from .auditing import Action, Operator, audited
from .locks import Reach
from .reading import CLAIMED_CALLS
from .rows import CALL_COLUMNS, JOB_STATE_COLUMNS, UNSTARTED_STAGES, job_state_from
from .session import Session, Statement
from .sweeping import BATCH, in_batches
from .transactions import Transaction, decide

_UNSTARTED = f"maintenance_call WHERE task = %s AND stage IN ({UNSTARTED_STAGES})"
REQUEUED = (WAITING | {Stage.STANDBY}) - {Stage.RESTORED}


class ClearedJobs(NamedTuple):
    ids: set[str]
    late: dict[str, str]  # by job id, the name of each schedule that is overdue
    failures_only: bool
    what: str  # for the record

    def premise(self, states: Iterable[JobState]) -> str:
        own = (state for state in states if self.failures_only or state.job.id in self.ids)
        return premises.of_alarms(own, self.late, failures_only=self.failures_only)


class UnstartedCalls(NamedTuple):
    """What `forget` would drop."""

    calls: int
    #: Of the calls that are no ticks: a tick that replaces its twin is the same work.
    latest_arrival: float | None

    def premise(self, states: Iterable[JobState]) -> str:
        return digest(tuple(self), premises.of_alarms(states, (), failures_only=True))


class ManualRun(NamedTuple):
    done_at: float
    actor: str


def record(by: Operator, verb: str, scope: Scope, name: str, detail: str = "") -> None:
    audited(Action(by, verb, scope, name), lambda _: (None, detail))


def pause(
    scope: Scope,
    name: str,
    seconds: float,
    by: Operator,
    detail: str,
    token: str = "",
    *,
    may_shorten: bool = True,
) -> Pause:
    """A plain pause takes the place of an earlier one. One with a `token` stands on its own."""

    def change(tx: Transaction) -> tuple[Pause, str]:
        now = tx.decision.now
        new = Pause(str(scope), name, now, now + seconds, by.reason, storable(by.actor), token)
        replaced = (
            p for p in tx.decision.pauses if (p.scope, p.name, p.token) == (scope, name, token)
        )
        if not may_shorten and (end := max((p.ends_at for p in replaced), default=0)) > new.ends_at:
            raise OperationError(
                f"The pause in force has {duration(end - now)} left, and shortening it takes the "
                "permission to resume. Nothing was done."
            )
        _end_pauses(tx, scope, name, token)
        tx.session.insert("maintenance_pause", [new._asdict()])
        return new, detail

    return audited(
        Action(by, "pause", scope, name),
        change,
        lambda tx: premises.of_pauses(tx.decision.pauses, scope, name),
    )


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
        pauses = [p for p in tx.decision.pauses if p.is_of(scope, name)]
        if not any(token in (None, pause.token) for pause in pauses):
            return False, None
        _end_pauses(tx, scope, name, token)
        return True, ""

    return audited(
        Action(by, "resume", scope, name),
        change,
        lambda tx: premises.of_pauses(tx.decision.pauses, scope, name),
    )


def release(lease: str, fence: int, by: Operator) -> Call | None:
    """End the hold with this fence. Returns None if the lease has no such holder any more."""

    def change(tx: Transaction) -> tuple[Call | None, str | None]:
        # By its fence, since a decision reads few of a lease's shared holders.
        sql = f"SELECT {CALL_COLUMNS} FROM {CLAIMED_CALLS} WHERE q.lease = %s AND c.fence = %s"
        tx.decision.calls.load([lease])
        for call in tx.decision.calls.adopt(tx.reader.matching(Statement(sql, (lease, fence)))):
            if call.stage == Stage.RUNNING:
                held = call.copy()
                endings.lose(tx.decision, call, RELEASED)
                return held, f"hold {fence} of {held.task} on {held.hold.host}"
        return None, None

    return audited(Action(by, "release", Scope.LEASE, lease), change, lambda _: str(fence))


def check_cancellable(call: Call, now: float) -> None:
    if problem := endings.obstacle_to_cancelling(call, now):
        raise OperationError(f"Call {call.public_id} of {call.task} {problem} Nothing was done.")


def cancel(shown: Call, by: Operator) -> Call:
    """Drop the call if it is parked, or mark it to stop. Returns it as it was."""

    def current(tx: Transaction) -> Call:
        call = tx.decision.calls.get(shown.id)
        if call is None or call.stage == Stage.DROPPED:
            raise OperationError(f"Call {shown.public_id} has just ended. Nothing was done.")
        return call

    def change(tx: Transaction) -> tuple[Call, str]:
        call = current(tx)
        check_cancellable(call, tx.decision.now)
        before, job = call.copy(), f" of job {call.job.name}" if call.job.name else ""
        if call.stage == Stage.RUNNING:
            call.amend(cancelled=True)
            return before, f"running call {call.public_id}{job}"
        endings.cancel(tx.decision, [call], StreakEnd.REVOKED)
        return before, f"parked call {call.public_id}{job}"

    action = Action(by, "cancel", Scope.TASK, shown.task)
    return audited(action, change, lambda tx: premises.of_call(current(tx)))


def latest_manual_run(task: str) -> ManualRun | None:
    return database.main.run(lambda session: _latest_manual_run(session, task))


def _latest_manual_run(session: Session, task: str) -> ManualRun | None:
    sql = "SELECT done_at, actor FROM maintenance_action WHERE verb = 'run' AND name = %s"
    rows = session.select(f"{sql} ORDER BY done_at DESC LIMIT 1", task)
    return ManualRun(*rows[0]) if rows else None


def run_premise(latest: ManualRun | None, schedules: str) -> str:
    return digest(latest and latest.done_at, schedules)


def record_run(task: str, by: Operator, detail: str, schedules: str) -> None:
    """`schedules` is a digest of what the task's schedules send."""
    audited(
        Action(by, "run", Scope.TASK, task),
        lambda _: (None, detail),
        lambda tx: run_premise(_latest_manual_run(tx.session, task), schedules),
    )


def unstarted_calls(task: str) -> UnstartedCalls:
    return database.main.run(lambda session: _unstarted_calls(session, task))


def _unstarted_calls(session: Session, task: str) -> UnstartedCalls:
    latest = f"MAX(CASE WHEN kind <> '{Kind.TICK}' THEN arrived_at END)"
    return UnstartedCalls(*session.select(f"SELECT COUNT(*), {latest} FROM {_UNSTARTED}", task)[0])


def forget(task: str, by: Operator) -> int:
    """Remove what is known of a task, its history aside. Returns how many calls it dropped."""

    def change(tx: Transaction) -> tuple[list[str], str]:
        # Last first, so that cancelling them in this order grants nothing to the next.
        rows = tx.session.select(f"SELECT id FROM {_UNSTARTED} ORDER BY sequence DESC", task)
        waiting = [call_id for (call_id,) in rows]
        if len(waiting) <= BATCH:
            _forget(tx, task, waiting)
        return waiting, f"dropped {plural(len(waiting), 'call')}"

    def premise(tx: Transaction) -> str:
        return _unstarted_calls(tx.session, task).premise(_job_states(tx, task))

    waiting = audited(Action(by, "forget", Scope.TASK, task), change, premise)
    if len(waiting) > BATCH:  # too many for one decision; a call that arrives meanwhile stays
        sweeping.cancel(waiting, StreakEnd.FORGOTTEN)
        decide(lambda tx: _forget(tx, task, []), reach=Reach.EVERYTHING)
    return len(waiting)


def _forget(tx: Transaction, task: str, call_ids: list[str]) -> None:
    """A live hold is left to end by itself."""
    decision = tx.decision
    calls = decision.calls.adopt(tx.reader.where("c.task = %s AND c.stage <> 'dropped'", task))
    kept = {call.id for call in calls if call.stage != Stage.RUNNING}.difference(call_ids)
    for call in calls:
        if call.hold_expired(decision.now):
            call.amend(rerun=False)
            endings.lose(decision, call, EXPIRED)
    unwanted = [call for call in calls if call in decision.calls and call.id not in kept]
    endings.cancel(decision, unwanted, StreakEnd.FORGOTTEN)
    if not kept and (streak := decision.streaks.get(task)):
        streaks.end(decision, streak, StreakEnd.FORGOTTEN)
    decision.clear_job_states(task)
    tx.session.delete("maintenance_failure", "task", [task])
    tx.session.delete("maintenance_task", "name", [task])
    # A schedule that still exists keeps its state, since it may go on sending this name.
    tx.session.write(f"DELETE FROM {schedule_rows.TABLE} WHERE task = %s AND row_id IS NULL", task)
    schedule_rows.settle(tx.session, decision.now, "task", [task])


def forget_jobs(task: str, jobs: ClearedJobs, by: Operator) -> int:
    """Clear what is on record against these jobs, and say how many had any. No call is dropped."""

    def change(tx: Transaction) -> tuple[int, str | None]:
        cleared = _clear_jobs(tx, task, jobs)
        return cleared, f"only {jobs.what}" if cleared else None

    action = Action(by, "clear", Scope.TASK, task)
    return audited(action, change, lambda tx: jobs.premise(_job_states(tx, task)))


def _job_states(tx: Transaction, task: str) -> list[JobState]:
    sql = f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE task = %s"
    return list(map(job_state_from, tx.session.select(sql, task)))


def _clear_jobs(tx: Transaction, task: str, jobs: ClearedJobs) -> int:
    decision, cleared = tx.decision, set(jobs.late)
    for state in _job_states(tx, task):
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

    audited(Action(by, "restored", Scope.ALL, ""), change)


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
    queued = f"stage IN ('{Stage.READY}', '{Stage.THROTTLED}', '{Stage.GRANTED}')"
    tx.session.write(f"UPDATE maintenance_call SET due_at = %s WHERE {queued}", now)
