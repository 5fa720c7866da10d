"""How runs end, and how calls leave without running."""

from dataclasses import replace
from typing import NamedTuple

from . import backlog, job_states, shares, streaks
from .calls import Call, Kind, Wait, Wake
from .decision import Decision
from .digests import digest
from .records import EXPIRED, RELEASED, Block, DroppedTick, Reason, Result, Run, StreakEnd
from .spec import Spec
from .stages import Asleep, Dropped, Expired, New, Ready, Stage

#: Begins the cause of a tick that gave way to the next.
REPLACED = "replaced by "


class Ending(NamedTuple):
    """How a run ended, as its process saw it."""

    result: Result
    error: str = ""  # an exception's class, never its message, which may quote arguments
    block: Block = Block("")  # why it stepped aside or deferred itself
    retry_after: float = 0
    reported: str = ""  # given to `hold.fail`, and kept if the call is parked
    resumable: bool = False  # it has a cursor
    quiet_seconds: float = 0  # if it is parked, its wake waits this long for its DEFERRED state
    ended_at: float | None = None  # if it is put on record later


def end_run(decision: Decision, call: Call, ending: Ending, spec: Spec | None = None) -> Result:
    """Returns the result that goes on record."""
    if call.hold.cancelled and _comes_back(call, ending):
        ending = Ending(Result.REVOKED)
    result, hold = ending.result, call.hold
    # A dead holder's run ended when its hold did, however much later that is noticed.
    silent = result == Result.LOST and call.hold_expired(decision.now)
    ended_at = hold.held_until if silent else ending.ended_at or decision.now
    decision.changes.runs.append(Run(call.copy(), result, ended_at, ending.error))
    streaks.note_wait(decision, call, hold.started_at)
    shares.note_end(decision, call, ended_at - hold.started_at)

    if result in (Result.YIELDED, Result.DEFERRED):
        _step_aside(decision, call, ending)
    elif result == Result.LOST and hold.rerun:
        call.wait = None
        join(decision, call)
        if hold.cancelled:
            drop(decision, call, StreakEnd.REVOKED)
    else:
        decision.calls.remove(call)

    if result == Result.SUCCEEDED:
        job_states.note_success(decision, call, ended_at, fixed_leases=bool(spec and spec.fixed))
        streaks.close(decision, call.task, StreakEnd.SUCCEEDED)
    elif result != Result.DEFERRED:
        retried = ending.error if result == Result.RETRIED else None
        job_states.note_turn(decision, call, ended_at, failure=_failure(ending), retried=retried)
        streaks.forget_blocker(decision, call.task)
    if result == Result.REVOKED:
        streaks.close(decision, call.task, StreakEnd.REVOKED)
    if hold.has_standby:
        _release_standbys(decision, call, result)
    return result


def lose(decision: Decision, call: Call, why: str) -> None:
    """End a hold in its holder's absence."""
    if call.hold.from_backup:
        # How that run ended is not in the backup. Usually it is the run that made the backup.
        end_run(decision, call, Ending(Result.IGNORED, Reason.RESTORED))
    else:
        end_run(decision, call, Ending(Result.LOST, why))


def join(decision: Decision, call: Call) -> None:
    """Join the queue as a newcomer."""
    decision.calls.move(call, Ready(decision.now, decision.next_number()))


def drop(decision: Decision, call: Call, cause: str) -> None:
    """The call will never run. One that has a message stays until Celery has been told."""
    if not call.has_message:
        decision.calls.remove(call)
        return
    note_dropped(decision, call, replaced=cause.startswith(REPLACED))
    decision.calls.move(call, Dropped(cause))
    call.origin, call.expires_at = call.origin._replace(twin=""), None
    send_soon(decision, call)


def send_soon(decision: Decision, call: Call) -> None:
    call.wake = call.wake._replace(wake_at=max(decision.now, call.wake.quiet_until or 0))


def keep_quiet(decision: Decision, call: Call, seconds: float) -> None:
    call.wake = call.wake._replace(quiet_until=decision.now + seconds if seconds else None)


def cancel(decision: Decision, calls: list[Call], how: StreakEnd) -> None:
    """Drop calls that are no longer wanted, and the streaks that only they kept open."""
    unwanted = [call for call in calls if call.stage not in (Stage.RUNNING, Stage.DROPPED)]
    waited = {call.task for call in unwanted if call.in_streak}
    for call in unwanted:
        streaks.note_wait(decision, call, decision.now)
        drop(decision, call, how)
    for task in waited:
        streaks.close(decision, task, how)


def obstacle_to_cancelling(call: Call, now: float) -> str:
    """Why an operator cannot cancel the call, as words that follow its name. Empty if they can."""
    if call.stage != Stage.RUNNING:
        waits = call.kind == Kind.INLINE
        return "waits in a process of its own, which has to be stopped instead." if waits else ""
    hold = call.hold
    if not call.lease_set:
        return f"is only watched. Revoke it with Celery, or stop process {hold.pid} on {hold.host}."
    if call.hold_expired(now):
        return "no longer renews its hold, so it would not hear. Release the hold instead."
    if hold.cancelled:
        return "is cancelled already, and stops at its next checkpoint."
    # Such as the program of `maintenance run`, which has no way to make one.
    if call.kind == Kind.INLINE and not hold.checkpoint_at:
        return f"has made no checkpoint to stop at. Stop process {hold.pid} on {hold.host} instead."
    return ""


def give_up(decision: Decision, call: Call) -> None:
    streaks.turn_away(decision, call)
    decision.calls.remove(call)


def keep_place(decision: Decision, call: Call) -> Call:
    """Leave a stand-in that holds a tick's place and wait for its schedule's next one."""
    kept = replace(
        call,
        id=digest(call.id, "place"),
        origin=call.origin._replace(task_id="", twin=call.twin_keys[-1]),
        has_message=False,
        expires_at=None,
        share=None,
        wake=Wake(grant_seconds=call.wake.grant_seconds),
        state=New(),
    )
    decision.calls.move(kept, Expired(*call.place))
    return kept


def expire(decision: Decision, call: Call) -> None:
    if call.kind == Kind.TICK and call.in_streak:
        keep_place(decision, call)
        # A pause or a window may be over long before the next tick comes.
        if (streak := decision.streaks.get(call.task)) and not streak.blocked_by:
            streaks.charge_to(streak, Block(Reason.EXPIRED), decision.now)
    elif call.in_streak:
        streaks.turn_away(decision, call)
    drop(decision, call, EXPIRED)


def put_to_sleep(decision: Decision, call: Call, block: Block, seconds: float) -> None:
    call.share = None
    decision.calls.move(call, Asleep(*call.place, decision.now + seconds, block.reason))
    streaks.defer(decision, call, block)


def note_dropped(decision: Decision, call: Call, *, replaced: bool = False) -> None:
    if call.kind == Kind.TICK:
        decision.changes.dropped_ticks.append(DroppedTick(call.task, decision.now, replaced))


def _comes_back(call: Call, ending: Ending) -> bool:
    if ending.result in (Result.RETRIED, Result.REQUEUED):
        return call.kind != Kind.INLINE  # or else the message is its caller's
    return ending.result in (Result.YIELDED, Result.DEFERRED)


def _failure(ending: Ending) -> str:
    if ending.result == Result.LOST and ending.error != RELEASED:
        return Result.LOST
    return ending.error if ending.result in (Result.FAILED, Result.LOST) else ""


def _step_aside(decision: Decision, call: Call, ending: Ending) -> None:
    if call.kind == Kind.INLINE:
        streaks.defer(decision, call, ending.block)
        give_up(decision, call)
        return
    call.has_message, call.failure = True, ending.reported
    keep_quiet(decision, call, ending.quiet_seconds)
    call.yielded = call.yielded or ending.resumable or ending.result == Result.YIELDED
    if call.yielded:
        call.expires_at = None  # it started in time, and half-done work has to be finished
    join(decision, call)
    if ending.result == Result.DEFERRED:
        put_to_sleep(decision, call, ending.block, ending.retry_after)
    else:
        call.wait = call.wait and Wait(call.wait.deferred_since, decision.now)
        streaks.defer(decision, call, Block(Reason.YIELDED, ending.block.blocked_by))
        backlog.file(decision, call)


def _release_standbys(decision: Decision, call: Call, result: Result) -> None:
    for tick in decision.calls.twins(call):
        # A suspended tick that was never deferred was on standby.
        suspended = tick.stage == Stage.SUSPENDED and tick.wait is None
        if not (tick.stage == Stage.STANDBY or (suspended and result == Result.SUCCEEDED)):
            continue
        if result == Result.SUCCEEDED:
            drop(decision, tick, f"not needed: its twin {call.origin.task_id} succeeded")
        elif call in decision.calls and call.stage != Stage.DROPPED:
            drop(decision, tick, f"merged into {call.origin.task_id}")
        else:
            join(decision, tick)
