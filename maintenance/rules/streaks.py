"""How streaks open, grow and end. They are keyed on the task that waits, and on nothing else."""

from copy import copy
from dataclasses import replace

from .board import Board
from .records import Block, Call, EndedStreak, Streak, StreakEnd

#: Blockers past this many are summed under one name, so a streak stays one small row.
_NAMED_BLOCKERS = 50
_OTHER_BLOCKERS = "(others)"


def defer(board: Board, call: Call, block: Block) -> None:
    """Count one deferral."""
    now = board.now
    key = call.task
    streak = board.streak(key) or Streak(task=key, opened_at=now, since=now, latest=now)
    board.streaks[key] = streak
    streak.latest, streak.count = now, streak.count + 1
    streak.lease_set, streak.max_wait = call.lease_set, call.max_wait
    charge_to(streak, block, now)

    call.reason = block.reason
    if call.deferred_since is None:
        call.deferred_since = now
    if call.waiting_since is None:
        call.waiting_since = now
    board.deferrals.append((call, copy(streak)))


def recall(board: Board, call: Call, token: str) -> None:
    """If the holder of `token` parked this call and never heard back, announce that now."""
    if call.token == token and call.has_message and (streak := board.streak(call.task)):
        board.deferrals.append((call, copy(streak)))


def charge_to(streak: Streak, block: Block | None, now: float) -> None:
    """Bill the time so far to the present blocker, and from now on to `block`, if any."""
    costs = streak.costs_at(now)
    if len(costs) > _NAMED_BLOCKERS + 1:
        least = min(costs.keys() - {_OTHER_BLOCKERS}, key=costs.__getitem__)
        rest = {name: seconds for name, seconds in costs.items() if name != least}
        costs = {**rest, _OTHER_BLOCKERS: rest.get(_OTHER_BLOCKERS, 0) + costs[least]}
    streak.costs = costs
    streak.charged_from = now if block else None
    if block:
        streak.reason, streak.blocked_by = block.reason, block.blocked_by


def note_wait(board: Board, call: Call, until: float) -> None:
    if call.waiting_since is not None and (streak := board.streak(call.task)):
        streak.longest_wait = max(streak.longest_wait, until - call.waiting_since)


def turn_away(board: Board, call: Call) -> None:
    """The call leaves without a turn. Its work counts as waiting until its lease set gets one."""
    standing = board.standing(call.task, call.lease_set)
    since = min(t for t in (standing.refused_since, call.waiting_since, board.now) if t is not None)
    board.standings[call.task, call.lease_set] = replace(standing, refused_since=since)
    if streak := board.streak(call.task):
        streak.longest_wait = max(streak.longest_wait, board.now - since)


def close(board: Board, task: str, how: StreakEnd) -> None:
    """End the task's streak, or, if other work of the task still waits, go on from the oldest."""
    streak = board.streak(task)
    if streak is None:
        return
    oldest = _oldest_wait(board, task)
    if oldest is None:
        end(board, streak, how)
    elif how == StreakEnd.SUCCEEDED:
        streak.since = max(streak.since, oldest)


def end(board: Board, streak: Streak, how: StreakEnd) -> None:
    charge_to(streak, None, board.now)
    board.ended_streaks.append(EndedStreak(streak, how))
    board.streaks[streak.task] = None


def _oldest_wait(board: Board, task: str) -> float | None:
    # The source answers as of before this decision: read past the rows it may have changed.
    on_board = sum(call.task == task for call in board.stored_calls.values())
    rows = board.source.longest_deferred(task, on_board + 1) if board.unread_count(task) else ()
    moments: list[float | None] = [since for key, since in rows if key not in board.stored_calls]
    moments += [c.deferred_since for c in board.calls.values() if c.task == task and c.in_streak]

    cleared = task in board.cleared_tasks
    stored = () if cleared else board.source.refusals(task, len(board.standings) + 1)
    standings = {(task, standing.lease_set): standing for standing in stored} | board.standings
    moments += [s.refused_since for s in standings.values() if s and s.task == task]
    return min((moment for moment in moments if moment is not None), default=None)
