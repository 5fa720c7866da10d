"""Adds to each task's facts what its lateness is counted from, without storing anything.

Where no start is stored yet, the count is from the earliest moment that the start can have been.
That may show `overdue` too soon, which is safer than hiding it.
"""

from collections.abc import Mapping

from maintenance.beat import periodic_tasks
from maintenance.rules.schedules import current_states, next_due
from maintenance.rules.states import Facts
from maintenance.store import schedules as stored


def add_due_times(facts: Mapping[str, Facts], now: float) -> None:
    """The number of queries does not depend on the number of tasks or schedules."""
    schedules = periodic_tasks.read(facts) if periodic_tasks.installed() else []
    without_a_row = periodic_tasks.without_a_row(facts, schedules)
    known = stored.read()[1] if schedules or without_a_row else {}
    # An edit that is not stored yet was made after the last sweep.
    swept_at = min(now, stored.last_swept_at()) if schedules else now
    states = current_states(schedules, known, swept_at, now)
    for schedule, state in zip(schedules, states, strict=True):
        if schedule.enabled and not schedule.error:
            schedule.due_at = next_due(schedule, state.watched_since or now, state.arrived_at, now)
        facts[schedule.task].schedules.append(schedule)

    # A task or entry that is not stored yet came with the last deploy, or a later one.
    new_tasks = [f for f in facts.values() if f.spec.options.stale_after and not f.first_seen_at]
    deployed_at = now
    if new_tasks or without_a_row.keys() - known.keys():
        first_seen = (f.first_seen_at or 0 for f in facts.values())
        deployed_at = min(now, max(stored.last_migrated_at(), *first_seen) or now)
    for new in new_tasks:
        new.deployed_at, new.on_estimate = deployed_at, True
    for name, task in without_a_row.items():
        if name not in known:
            facts[task].unscheduled_since[name] = deployed_at
            facts[task].on_estimate = True
        elif known[name].timing is None and (since := known[name].watched_since):
            facts[task].unscheduled_since[name] = since
