"""Keeps each schedule's stored state, and its parked ticks, in step with beat's tables."""

from collections.abc import Collection

from maintenance.celery.discovery import guarded_tasks
from maintenance.rules.records import StreakEnd
from maintenance.rules.schedules import ScheduleState, compare
from maintenance.store import schedules as stored
from maintenance.store import sweeping

from . import periodic_tasks


def reconcile(tasks: Collection[str] | None = None) -> None:
    """Store what is new or changed for these tasks, or all, and drop the ticks of what is off."""
    if not periodic_tasks.installed():
        return
    # The states first, so that a schedule created meanwhile is not taken for a deleted one.
    now, known = stored.read(tasks)
    if tasks is None:
        tasks = stored.known_tasks() | guarded_tasks().keys()
    schedules = periodic_tasks.read(tasks)
    changes = compare(schedules, periodic_tasks.without_a_row(tasks, schedules), known, now)
    for old, name in changes.renamed:
        stored.rename_ticks(old, name)
    if changes.switched_off:
        _drop_ticks(changes.switched_off, {s.task for s in schedules if s.enabled})
    # Last, so that whatever is cut short is done again by the next pass.
    if changes.saved or changes.deleted:
        stored.save(changes.saved, changes.deleted)


def _drop_ticks(switched_off: list[ScheduleState], still_scheduled: set[str]) -> None:
    ticks = stored.parked_ticks()
    unwanted = [tick for state in switched_off for tick in ticks.get((state.task, state.name), ())]
    sweeping.cancel(unwanted, StreakEnd.DISABLED)
    # A streak also stays open after a failed run, when there is no tick to drop.
    unscheduled = {state.task for state in switched_off} - still_scheduled
    for task in unscheduled & stored.tasks_in_a_streak():
        stored.close_streak(task)
