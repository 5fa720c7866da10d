"""Keeps each schedule's stored state, and its parked ticks, in step with beat's tables."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, repeat

from maintenance.celery.discovery import followed_tasks
from maintenance.conf import config
from maintenance.rules.schedule_edits import Edit, Moment, edits
from maintenance.rules.schedules import Schedule, ScheduleState
from maintenance.store import schedule_edits
from maintenance.store import schedules as stored

from . import entries, periodic_tasks
from .calls import ScheduledCalls, send_tick, twin_key_as, unseen_tasks

#: With more, all schedules are reconciled: a list could pass SQLite's limit on parameters.
_MOST_NAMES = 500


def reconcile(tasks: Collection[str] | None = None, names: Collection[str] = ()) -> None:
    """Store what is new or changed for these tasks, or all, and have the parked ticks follow.

    `names` are schedules that may have had another task until now.
    """
    if not periodic_tasks.installed():
        return
    # The states first, so that a schedule created meanwhile is not taken for a deleted one.
    now, (tasks, known) = stored.now(), _with_former_tasks(tasks, names)
    unseen = unseen_tasks()
    if tasks is not None and not known and unseen.issuperset(tasks):
        return
    schedules = [
        schedule
        for schedule in periodic_tasks.read(tasks)
        # MySQL also matches another letter case.
        if (tasks is None or schedule.task in tasks)
        and (schedule.task not in unseen or schedule.name in known)
    ]
    calls, jobless = ScheduledCalls(schedules), stored.without_a_job_state()

    changes, lease_sets = [], {}
    found = edits(schedules, known, Moment(now, now, periodic_tasks.read_timing))
    for (before, state), schedule in zip(found, chain(schedules, repeat(None)), strict=False):
        after: ScheduleState | None = state
        scheduled = None
        if before and _is_done_with(before, state, unseen, now):
            after = None
        elif schedule and schedule.enabled:
            if not state.job_kind or state.name in jobless or state.name not in known:
                scheduled = calls.job_of(schedule)
            after = state.with_job(scheduled.job) if scheduled else state
        if scheduled and after and after.job_id == scheduled.job.id:
            lease_sets[after.job_id] = scheduled.lease_set
        if after != before or (after and after.job_id in lease_sets):
            changes.append(Edit(before, after))
    changes += _awaited(schedules, known, tasks, now)
    for state, app in schedule_edits.apply(changes, lease_sets, twin_key_as):
        send_tick(state, app)


def reconcile_entries() -> None:
    """Store when each entry of `beat_schedule` that has no row was first seen, and its job."""
    if not (found := entries.of_watched_tasks()):
        return
    tasks, names = followed_tasks(), {entry.task for entry in found}
    jobs = {name: job for task in names for name, job in entries.jobs_of(tasks[task]).items()}
    now, known, changes = stored.now(), stored.read(names, list(jobs)[:_MOST_NAMES]), []
    for entry in found:
        before, job = known.get(entry.name), jobs.get(entry.name)
        if before and before.row_id is not None:
            continue  # beat has made a row of it after all
        call = job.id if job else ""
        if not before or (before.task, before.call) != (entry.task, call):
            new = ScheduleState(entry.name, entry.task, call=call, watched_since=now)
            if before:
                since = before.watched_since or before.arrived_at
                new = new._replace(watched_since=since, arrived_at=before.arrived_at)
            # A tick has the last word on its job, unless the entry has been edited since.
            job = before.job if before and before.job and not before.call else job
            changes.append(Edit(before, new.with_job(job) if job else new))
    schedule_edits.apply(changes, {job.id: () for job in jobs.values() if job}, twin_key_as)


def _with_former_tasks(
    tasks: Collection[str] | None, names: Collection[str]
) -> tuple[Collection[str] | None, dict[str, ScheduleState]]:
    """These tasks and those that the named schedules had, and the stored states of them all."""
    if tasks is None or len(names) > _MOST_NAMES:
        return None, stored.read()
    known = stored.read(tasks, names)
    if former := {state.task for state in known.values()} - set(tasks):
        tasks = former.union(tasks)
        known = stored.read(tasks)
    return tasks, known


def _is_done_with(
    before: ScheduleState, after: ScheduleState, unseen: set[str], now: float
) -> bool:
    if before.task == after.task and after.task in unseen:
        return True
    if after.row_id is not None or not before.is_lapsed(now):
        return False
    # A deleted schedule's state is what shows that its job is no longer wanted, and so not stale.
    return before.one_off or now - (before.off_at or now) > config().keep_history


def _awaited(
    schedules: list[Schedule],
    known: Mapping[str, ScheduleState],
    tasks: Collection[str] | None,
    now: float,
) -> Iterator[Edit]:
    """Start the count for each entry of `beat_schedule` that beat has yet to make a row for."""
    followed = stored.registered_tasks() | followed_tasks().keys()
    followed = followed if tasks is None else followed.intersection(tasks)
    taken = known.keys() | {schedule.name for schedule in schedules}
    for name, task in periodic_tasks.without_a_row(followed, schedules).items():
        if name not in taken:
            yield Edit(None, ScheduleState(name, task, watched_since=now))
