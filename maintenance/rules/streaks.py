"""How streaks open, grow and end. They are keyed on the task that waits, and on nothing else."""

from copy import copy

from . import job_states
from .calls import Call, Wait
from .decision import Decision
from .records import Block, EndedStreak, Streak, StreakEnd

#: Blockers past this many are summed under one name, so a streak stays one small row.
_NAMED_BLOCKERS = 50
_OTHER_BLOCKERS = "(others)"


def defer(decision: Decision, call: Call, block: Block) -> None:
    """Count one deferral."""
    now = decision.now
    key = call.task
    streak = decision.streaks.get(key) or Streak(task=key, opened_at=now, since=now, latest=now)
    decision.streaks.put(key, streak)
    streak.latest, streak.count = now, streak.count + 1
    streak.lease_set, streak.max_wait = call.lease_set, call.options.max_wait
    charge_to(streak, block, now)
    call.wait = call.wait or Wait(now, now)
    decision.effects.deferrals.append((call, copy(streak)))


def recount(decision: Decision, one: Call, waiting: int, since: float) -> None:
    """Make a streak that has been tampered with agree with the calls that wait, such as `one`."""
    task = one.task
    made_anew = Streak(task=task, opened_at=since, since=since, latest=since, count=waiting)
    streak = decision.streaks.get(task) or made_anew
    streak.waiting, streak.since = waiting, min(streak.since, since)
    streak.lease_set, streak.max_wait = one.lease_set, one.options.max_wait
    decision.streaks.put(task, streak)


def repeat_announcement(decision: Decision, call: Call, token: str) -> None:
    """The process with this token parked the call, but the reply to its commit was lost."""
    if call.token == token and call.has_message and (streak := decision.streaks.get(call.task)):
        decision.effects.deferrals.append((call, copy(streak)))


def charge_to(streak: Streak, block: Block | None, now: float) -> None:
    """Add the time so far to the present blocker's cost. From now on it is `block`'s, if any."""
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
    if call.wait and (streak := decision.streaks.get(call.task)):
        streak.longest_wait = max(streak.longest_wait, until - call.wait.waiting_since)


def turn_away(decision: Decision, call: Call) -> None:
    """The call leaves without a turn. Its work counts as waiting until its job gets one."""
    waiting_since = call.wait.waiting_since if call.wait else decision.now
    since = job_states.note_refusal(decision, call, waiting_since)
    if streak := decision.streaks.get(call.task):
        streak.longest_wait = max(streak.longest_wait, decision.now - since)


def forget_blocker(decision: Decision, task: str) -> None:
    """After a run that did not succeed: the streak goes on, but nothing may be blocking it."""
    if (streak := decision.streaks.get(task)) and not decision.streaks.waiting_count(task):
        charge_to(streak, None, decision.now)
        streak.reason = streak.blocked_by = ""


def close(decision: Decision, task: str, how: StreakEnd) -> None:
    """End the task's streak, or, if other work of the task still waits, go on from the oldest."""
    streak = decision.streaks.get(task)
    if streak is None:
        return
    oldest = _oldest_wait(decision, task)
    if oldest is None:
        end(decision, streak, how)
    elif how == StreakEnd.SUCCEEDED:
        streak.since = max(streak.since, oldest)


def end(decision: Decision, streak: Streak, how: StreakEnd) -> None:
    charge_to(streak, None, decision.now)
    decision.changes.ended_streaks.append(EndedStreak(streak, how, decision.now))
    decision.streaks.put(streak.task, None)


def _oldest_wait(decision: Decision, task: str) -> float | None:
    calls, changes, source = decision.calls, decision.changes, decision.source
    moments = [
        c.wait.deferred_since for c in calls.all() if c.task == task and c.in_streak and c.wait
    ]
    # The source answers as of before this decision, so read past the rows it may have changed.
    read = sum(old.task == task for old, _ in calls.versions() if old)
    rows = source.longest_deferred(task, read + 1)
    moments += [since for call_id, since in rows if not calls.as_stored(call_id)]

    stored = source.refusals(task, len(changes.job_states) + 2)
    kept = (job for job in stored if not any(clearing.covers(job) for clearing in changes.cleared))
    jobs = {state.job.id: state for state in kept} | changes.job_states
    moments += [j.refused_since for j in jobs.values() if j and j.task == task and j.refused_since]
    return min(moments, default=None)
