"""Adds to each task's facts what its lateness is counted from, without storing anything.

Where no start is stored yet, the count is from the earliest moment that the start can have been.
That may show `overdue` too soon, which is safer than hiding it.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from maintenance.beat import entries, periodic_tasks
from maintenance.beat.calls import ScheduledCalls, plain_tasks
from maintenance.celery.discovery import followed_tasks
from maintenance.celery.guard import guard_of
from maintenance.conf import config
from maintenance.rules import jobs
from maintenance.rules.leases import Leases
from maintenance.rules.options import watched
from maintenance.rules.schedule_edits import Moment, edits, is_current
from maintenance.rules.schedules import Schedule, ScheduleState, owed_at
from maintenance.rules.spec import Spec
from maintenance.rules.states import Facts
from maintenance.store import schedules as stored


def add_due_times(facts: dict[str, Facts], now: float) -> None:
    """It also adds the facts of tasks that a schedule sends and nobody has.

    The number of queries does not depend on the number of tasks or schedules.
    """
    schedules = periodic_tasks.read() if periodic_tasks.installed() else []
    in_settings = entries.of_watched_tasks(schedules)
    unguarded = _add_tasks(facts, [*schedules, *in_settings])
    schedules = [schedule for schedule in schedules if schedule.task in facts]
    without_a_row = periodic_tasks.without_a_row(facts, schedules)
    known = stored.read() if periodic_tasks.installed() or in_settings else {}

    states = _current_states(schedules, known, now)
    deployed_at = _deploy_time(facts, now)
    for entry in in_settings:
        state = known.get(entry.name) or ScheduleState(entry.name, entry.task, call=entry.name)
        since = state.watched_since or state.arrived_at
        facts[entry.task].on_estimate |= since is None
        states[entry.name] = state._replace(watched_since=since or deployed_at(), off_at=None)
    for schedule in (*schedules, *in_settings):
        of_task, state = facts[schedule.task], states[schedule.name]
        of_task.schedules.append(schedule)
        if not schedule.enabled or schedule.task in unguarded:
            continue
        # Forgetting a task that is gone does not settle a schedule that still sends it.
        state = state._replace(settled_at=None) if of_task.unknown_task else state
        schedule.due_at = owed_at(schedule, state, now)
        if schedule.due_at is not None and schedule.due_at <= now:
            schedule.job = state.job or jobs.scheduled(state.task, state.call, {}, state.name)
    if off := [state for state in states.values() if state.off_at and state.task in facts]:
        wanted = {state.job_id for state in states.values() if not state.off_at}
        for state in (state for state in off if state.job_id not in wanted):
            facts[state.task].switched_off.add(state.job_id)
    _add_estimates(facts, without_a_row, states, deployed_at)


def _add_tasks(facts: dict[str, Facts], schedules: list[Schedule]) -> set[str]:
    """Add the tasks that only a schedule names. Returns those whose ticks are never seen."""
    plain, followed = plain_tasks(), followed_tasks()
    watching, unguarded = (plain, set[str]()) if config().watch else (set[str](), plain)
    sent = {schedule.task for schedule in schedules if schedule.enabled}
    sent.update(periodic_tasks.without_a_row(watching, schedules).values() if watching else ())
    for task in sent - unguarded - facts.keys():
        facts[task] = Facts(Spec(task, config().defaults))
    for name, known in facts.items():
        # A hold() may share its name with a task that has no guard.
        known.unguarded = name in unguarded and known.spec.app is not None
        known.unknown_task = not (name in followed or name in watching or known.first_seen_at)
        if name in watching and (name in sent or known.spec.app is not None):
            known.spec = _watched_spec(known.spec, followed.get(name))
    return unguarded


def _watched_spec(on_record: Spec, task: Any) -> Spec:
    """Of a task that `WATCH` follows. `task` is None if only workers have its code."""
    if task:
        with suppress(ImproperlyConfigured):
            return guard_of(task).spec
    options = watched(config().defaults, {})
    return Spec.of(on_record.name, options, fixed=Leases(), app=on_record.app or "")


def _deploy_time(facts: Mapping[str, Facts], now: float) -> Callable[[], float]:
    """It costs queries, so it is worked out only if it is wanted."""
    first_seen = (f.first_seen_at or 0 for f in facts.values())
    return cache(lambda: min(now, max([stored.last_migrated_at(), *first_seen]) or now))


def _current_states(
    schedules: list[Schedule], known: Mapping[str, ScheduleState], now: float
) -> dict[str, ScheduleState]:
    """By name, the states as they will be once the latest edits are stored."""
    rest, states, changed = dict(known), {}, []
    for schedule in schedules:
        if is_current(schedule, known.get(schedule.name)):
            states[schedule.name] = rest.pop(schedule.name)
        else:
            changed.append(schedule)
    # An edit that is not stored yet was made after the last sweep.
    swept_at = min(now, stored.last_swept_at()) if changed else now
    calls = ScheduledCalls(changed)
    found = edits(changed, rest, Moment(now, swept_at, periodic_tasks.read_timing))
    states |= {name: state for name, state in rest.items() if state.timing is None}
    states |= {after.name: after for _, after in found}
    for schedule in changed:
        state = states[schedule.name]
        if not state.job_kind and (scheduled := calls.job_of(schedule)):
            states[state.name] = state.with_job(scheduled.job)
    return states


def _add_estimates(
    facts: Mapping[str, Facts],
    without_a_row: Mapping[str, str],
    known: Mapping[str, ScheduleState],
    deployed_at: Callable[[], float],
) -> None:
    """A task or entry that is not stored yet came with the last deploy, or a later one."""
    new_tasks = [f for f in facts.values() if f.spec.options.stale_after and not f.first_seen_at]
    for new in new_tasks:
        new.deployed_at, new.on_estimate = deployed_at(), True
    for name, task in without_a_row.items():
        if (state := known.get(name)) is None:
            facts[task].unscheduled_since[name] = deployed_at()
            facts[task].on_estimate = True
        elif state.row_id is None and (since := state.off_at or state.watched_since):
            facts[task].unscheduled_since[name] = max(since, state.settled_at or 0)
