"""How runs end, and how calls leave without running."""

from dataclasses import replace
from typing import NamedTuple

from . import backlog, streaks
from .decision import Decision, copy_of
from .records import (
    RELEASED,
    Block,
    Call,
    JobState,
    Kind,
    Reason,
    Result,
    Run,
    Stage,
    StreakEnd,
    digest,
)
from .spec import Spec


class Ending(NamedTuple):
    result: Result
    error: str = ""  # an exception's class, never its message, which may quote arguments
    block: Block = Block("")  # why it stepped aside or deferred itself
    retry_after: float = 0
    resumable: bool = False  # it has a cursor
    quiet_seconds: float = 0


def end_run(decision: Decision, call: Call, ending: Ending, spec: Spec | None = None) -> None:
    result, now = ending.result, decision.now
    # A dead holder's run ended when its hold did, however much later that is noticed.
    silent = result == Result.LOST and call.hold_expired(now)
    ended_at = (call.held_until or now) if silent else now
    decision.runs.append(Run(copy_of(call), result, ended_at, ending.error))
    streaks.note_wait(decision, call, call.started_at or now)
    rerun, has_standby = call.rerun, call.has_standby
    call.rerun = call.has_standby = False

    if result in (Result.YIELDED, Result.DEFERRED):
        _step_aside(decision, call, ending)
    elif result == Result.LOST and rerun:
        call.waiting_since = call.deferred_since = None
        rejoin(decision, call)
    else:
        decision.remove(call)

    if result == Result.SUCCEEDED:
        _clear_job_state(decision, call, spec)
        streaks.close(decision, call.task, StreakEnd.SUCCEEDED)
    elif result != Result.DEFERRED:
        _note_turn(decision, call, ending, ended_at)
    if has_standby:
        _release_standbys(decision, call, result)


def rejoin(decision: Decision, call: Call) -> None:
    """Join the queue as a newcomer."""
    call.joined_at, call.turn = decision.now, decision.next_turn()
    call.started_at = call.checkpoint_at = None
    decision.move(call, Stage.READY)


def drop(decision: Decision, call: Call, why: str) -> None:
    """The call will never run. One that Celery knows of stays until its state has said why."""
    # A cancelled call's row has a second use: it keeps a redelivered message from reviving it.
    if not call.has_message or (call.unobserved and why not in set(StreakEnd)):
        decision.remove(call)
        return
    decision.move(call, Stage.DROPPED)
    call.reason, call.twin, call.expires_at = why, "", None
    call.wake_at = max(decision.now, call.quiet_until or 0)


def cancel(decision: Decision, calls: list[Call], how: StreakEnd) -> None:
    """Drop calls that are no longer wanted, and the streaks that only they kept open."""
    unwanted = [call for call in calls if call.stage not in (Stage.RUNNING, Stage.DROPPED)]
    waited = {call.task for call in unwanted if call.in_streak}
    for call in unwanted:
        streaks.note_wait(decision, call, decision.now)
        drop(decision, call, how)
    for task in waited:
        streaks.close(decision, task, how)


def expire(decision: Decision, call: Call) -> None:
    if call.kind == Kind.TICK and call.in_streak:
        kept = replace(
            call, id=digest(call.id, "place"), task_id="", has_message=False, expires_at=None
        )
        kept.twin = call.twin_keys[-1]
        decision.move(kept, Stage.EXPIRED)
    elif call.in_streak:
        streaks.turn_away(decision, call)
    drop(decision, call, "expired")


def put_to_sleep(decision: Decision, call: Call, block: Block, seconds: float) -> None:
    decision.move(call, Stage.ASLEEP)
    call.not_before = decision.now + seconds
    streaks.defer(decision, call, block)


def _clear_job_state(decision: Decision, call: Call, spec: Spec | None) -> None:
    if spec and spec.fixed:
        # Any other lease set on record is from before the task's lease was renamed.
        decision.clear_job_states(call.task)
        return
    # A call that failed before its lease names were known is filed under no lease set.
    decision.job_states[call.task, ()] = None
    decision.job_states[call.task, call.lease_set] = (
        JobState(task=call.task, lease_set=call.lease_set, succeeded_at=decision.now)
        if spec and spec.stale_after
        else None
    )


def _note_turn(decision: Decision, call: Call, ending: Ending, ended_at: float) -> None:
    """The lease set has had a turn, though no success."""
    known = decision.job_state(call.task, call.lease_set)
    job_state = replace(known, refused_since=None)
    if ending.result in (Result.FAILED, Result.LOST):
        lost = ending.result == Result.LOST and ending.error != RELEASED
        failure = Result.LOST if lost else ending.error
        job_state = replace(job_state, failed_at=ended_at, failure=failure)
    if job_state != known:
        worth_a_row = job_state.failed_at or job_state.succeeded_at
        decision.job_states[call.task, call.lease_set] = job_state if worth_a_row else None


def _step_aside(decision: Decision, call: Call, ending: Ending) -> None:
    if call.kind == Kind.INLINE:
        streaks.defer(decision, call, ending.block)
        streaks.turn_away(decision, call)
        decision.remove(call)
        return
    call.has_message = True
    call.quiet_until = decision.now + ending.quiet_seconds if ending.quiet_seconds else None
    call.yielded = call.yielded or ending.resumable or ending.result == Result.YIELDED
    if call.yielded:
        call.expires_at = None  # it started in time, and half-done work has to be finished
    rejoin(decision, call)
    if ending.result == Result.DEFERRED:
        put_to_sleep(decision, call, ending.block, ending.retry_after)
    else:
        call.waiting_since = decision.now
        streaks.defer(decision, call, Block(Reason.YIELDED, ending.block.blocked_by))
        backlog.file(decision, call)


def _release_standbys(decision: Decision, call: Call, result: Result) -> None:
    for tick in decision.twins(call):
        if tick.stage != Stage.STANDBY:
            continue
        if result == Result.SUCCEEDED:
            drop(decision, tick, f"not needed: its twin {call.task_id} succeeded")
        elif call.id in decision.calls:
            drop(decision, tick, f"merged into {call.task_id}")
        else:
            rejoin(decision, tick)
