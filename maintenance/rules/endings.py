"""How runs end, and how calls leave without running."""

from dataclasses import replace
from typing import NamedTuple

from . import lanes, streaks
from .board import Board, copy_of
from .records import (
    RELEASED,
    Block,
    Call,
    Kind,
    Reason,
    Result,
    Run,
    Stage,
    Standing,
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


def end_run(board: Board, call: Call, ending: Ending, spec: Spec | None = None) -> None:
    result, now = ending.result, board.now
    # A dead holder's run ended when its hold did, however much later that is noticed.
    silent = result == Result.LOST and call.hold_expired(now)
    ended_at = (call.held_until or now) if silent else now
    board.runs.append(Run(copy_of(call), result, ended_at, ending.error))
    streaks.note_wait(board, call, call.started_at or now)
    rerun, shadowed = call.rerun, call.shadowed
    call.rerun = call.shadowed = False

    if result in (Result.YIELDED, Result.DEFERRED):
        _step_aside(board, call, ending)
    elif result == Result.LOST and rerun:
        call.waiting_since = call.deferred_since = None
        rejoin(board, call)
    else:
        board.remove(call)

    if result == Result.SUCCEEDED:
        _clear_standing(board, call, spec)
        streaks.close(board, call.task, StreakEnd.SUCCEEDED)
    elif result != Result.DEFERRED:
        _note_turn(board, call, ending, ended_at)
    if shadowed:
        _release_shadows(board, call, result)


def rejoin(board: Board, call: Call) -> None:
    """Join the queue as a newcomer."""
    call.joined_at, call.turn = board.now, board.next_turn()
    call.started_at = call.checkpoint_at = None
    board.move(call, Stage.READY)


def drop(board: Board, call: Call, why: str) -> None:
    """The call will never run. One that Celery knows of stays until its state has said why."""
    # A cancelled call's row has a second use: it keeps a redelivered message from reviving it.
    if not call.has_message or (call.unobserved and why not in set(StreakEnd)):
        board.remove(call)
        return
    board.move(call, Stage.DROPPED)
    call.reason, call.twin, call.expires_at = why, "", None
    call.wake_at = max(board.now, call.quiet_until or 0)


def cancel(board: Board, calls: list[Call], how: StreakEnd) -> None:
    """Drop calls that are no longer wanted, and the streaks that only they kept open."""
    unwanted = [call for call in calls if call.stage not in (Stage.RUNNING, Stage.DROPPED)]
    waited = {call.task for call in unwanted if call.in_streak}
    for call in unwanted:
        streaks.note_wait(board, call, board.now)
        drop(board, call, how)
    for task in waited:
        streaks.close(board, task, how)


def expire(board: Board, call: Call) -> None:
    if call.kind == Kind.TICK and call.in_streak:
        kept = replace(
            call, id=digest(call.id, "place"), task_id="", has_message=False, expires_at=None
        )
        kept.twin = call.twin_keys[-1]
        board.move(kept, Stage.EXPIRED)
    elif call.in_streak:
        streaks.turn_away(board, call)
    drop(board, call, "expired")


def put_to_sleep(board: Board, call: Call, block: Block, seconds: float) -> None:
    board.move(call, Stage.ASLEEP)
    call.not_before = board.now + seconds
    streaks.defer(board, call, block)


def _clear_standing(board: Board, call: Call, spec: Spec | None) -> None:
    if spec and spec.fixed:
        # Any other lease set on record is from before the task's lease was renamed.
        board.clear_standings(call.task)
        return
    # A call that failed before its lease names were known is filed under no lease set.
    board.standings[call.task, ()] = None
    board.standings[call.task, call.lease_set] = (
        Standing(task=call.task, lease_set=call.lease_set, succeeded_at=board.now)
        if spec and spec.stale_after
        else None
    )


def _note_turn(board: Board, call: Call, ending: Ending, ended_at: float) -> None:
    """The lease set has had a turn, though no success."""
    known = board.standing(call.task, call.lease_set)
    standing = replace(known, refused_since=None)
    if ending.result in (Result.FAILED, Result.LOST):
        lost = ending.result == Result.LOST and ending.error != RELEASED
        failure = Result.LOST if lost else ending.error
        standing = replace(standing, failed_at=ended_at, failure=failure)
    if standing != known:
        worth_a_row = standing.failed_at or standing.succeeded_at
        board.standings[call.task, call.lease_set] = standing if worth_a_row else None


def _step_aside(board: Board, call: Call, ending: Ending) -> None:
    if call.kind == Kind.INLINE:
        streaks.defer(board, call, ending.block)
        streaks.turn_away(board, call)
        board.remove(call)
        return
    call.has_message = True
    call.quiet_until = board.now + ending.quiet_seconds if ending.quiet_seconds else None
    call.yielded = call.yielded or ending.resumable or ending.result == Result.YIELDED
    if call.yielded:
        call.expires_at = None  # it started in time, and half-done work has to be finished
    rejoin(board, call)
    if ending.result == Result.DEFERRED:
        put_to_sleep(board, call, ending.block, ending.retry_after)
    else:
        call.waiting_since = board.now
        streaks.defer(board, call, Block(Reason.YIELDED, ending.block.blocked_by))
        lanes.file(board, call)


def _release_shadows(board: Board, call: Call, result: Result) -> None:
    for tick in board.twins(call):
        if tick.stage != Stage.SHADOW:
            continue
        if result == Result.SUCCEEDED:
            drop(board, tick, f"not needed: its twin {call.task_id} succeeded")
        elif call.id in board.calls:
            drop(board, tick, f"merged into {call.task_id}")
        else:
            rejoin(board, tick)
