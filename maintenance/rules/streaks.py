"""How streaks open, grow and end. They are keyed on the task that waits, and on nothing else."""

from copy import copy
from dataclasses import replace

from .decision import Decision
from .records import Block, Call, EndedStreak, Streak, StreakEnd

#: Blockers past this many are summed under one name, so a streak stays one small row.
_NAMED_BLOCKERS = 50
_OTHER_BLOCKERS = "(others)"


def defer(decision: Decision, call: Call, block: Block) -> None:
    """Count one deferral."""
    now = decision.now
    key = call.task
    streak = decision.streak(key) or Streak(task=key, opened_at=now, since=now, latest=now)
    decision.streaks[key] = streak
    streak.latest, streak.count = now, streak.count + 1
    streak.lease_set, streak.max_wait = call.lease_set, call.max_wait
    charge_to(streak, block, now)

    call.reason = block.reason
    if call.deferred_since is None:
        call.deferred_since = now
    if call.waiting_since is None:
        call.waiting_since = now
    decision.deferrals.append((call, copy(streak)))


def recall(decision: Decision, call: Call, token: str) -> None:
    """If the holder of `token` parked this call and never heard back, announce that now."""
    if call.token == token and call.has_message and (streak := decision.streak(call.task)):
        decision.deferrals.append((call, copy(streak)))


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


def note_wait(decision: Decision, call: Call, until: float) -> None:
    if call.waiting_since is not None and (streak := decision.streak(call.task)):
        streak.longest_wait = max(streak.longest_wait, until - call.waiting_since)


def turn_away(decision: Decision, call: Call) -> None:
    """The call leaves without a turn. Its work counts as waiting until its lease set gets one."""
    job_state = decision.job_state(call.task, call.lease_set)
    since = min(
        t for t in (job_state.refused_since, call.waiting_since, decision.now) if t is not None
    )
    decision.job_states[call.task, call.lease_set] = replace(job_state, refused_since=since)
    if streak := decision.streak(call.task):
        streak.longest_wait = max(streak.longest_wait, decision.now - since)


def close(decision: Decision, task: str, how: StreakEnd) -> None:
    """End the task's streak, or, if other work of the task still waits, go on from the oldest."""
    streak = decision.streak(task)
    if streak is None:
        return
    oldest = _oldest_wait(decision, task)
    if oldest is None:
        end(decision, streak, how)
    elif how == StreakEnd.SUCCEEDED:
        streak.since = max(streak.since, oldest)


def end(decision: Decision, streak: Streak, how: StreakEnd) -> None:
    charge_to(streak, None, decision.now)
    decision.ended_streaks.append(EndedStreak(streak, how))
    decision.streaks[streak.task] = None


def _oldest_wait(decision: Decision, task: str) -> float | None:
    # The source answers as of before this decision: read past the rows it may have changed.
    already_read = sum(call.task == task for call in decision.stored_calls.values())
    rows = (
        decision.source.longest_deferred(task, already_read + 1)
        if decision.unread_count(task)
        else ()
    )
    moments: list[float | None] = [since for key, since in rows if key not in decision.stored_calls]
    moments += [c.deferred_since for c in decision.calls.values() if c.task == task and c.in_streak]

    cleared = task in decision.cleared_tasks
    stored = () if cleared else decision.source.refusals(task, len(decision.job_states) + 1)
    job_states = {
        (task, job_state.lease_set): job_state for job_state in stored
    } | decision.job_states
    moments += [s.refused_since for s in job_states.values() if s and s.task == task]
    return min((moment for moment in moments if moment is not None), default=None)
