"""Follows django-celery-beat's schedules, where it is installed: what is owed, and what is dropped.

Beat's `last_run_at` and `date_changed` move whenever it sends a tick, with or without a worker. So
lateness is counted from the last tick that arrived, or from when the timing was first seen.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models.signals import post_delete, post_save

from maintenance.celery import apps as celery_apps
from maintenance.celery.discovery import guarded_tasks
from maintenance.celery.publisher import follow_up
from maintenance.celery.sweeping import cancel_calls
from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.records import StreakEnd, digest
from maintenance.rules.schedules import next_due
from maintenance.rules.states import Facts, Timetable
from maintenance.store import database
from maintenance.store import schedules as stored
from maintenance.store.schedules import DISABLED, Watch

from . import periodic_tasks
from .periodic_tasks import Entry


def timetables(tasks: Collection[str], now: float) -> dict[str, list[Timetable]]:
    """The schedules of these tasks, in a fixed number of queries."""
    if not periodic_tasks.installed():
        return {}
    entries = periodic_tasks.read(tasks)
    watches = _Watches(stored.read()[1] if entries else {}, now)
    found: dict[str, list[Timetable]] = {}
    for entry in entries:
        due_at, error = None, ""
        if entry.enabled:
            watch = watches.follow(entry)
            if entry.timing:
                due_at = next_due(entry.timing, watch.watched_since or now, watch.arrived_at, now)
            else:
                error = entry.description
        timetable = Timetable(entry.id, entry.name, entry.description, entry.enabled, due_at, error)
        found.setdefault(entry.task, []).append(timetable)
    _save_soon(watches.changed)
    return found


def awaiting_beat(facts: Mapping[str, Facts], now: float) -> list[Watch]:
    """The `beat_schedule` entries that have no row. Beat writes those as it starts."""
    missing = {
        name: entry["task"]
        for app in celery_apps.loaded()
        if app.conf.beat_schedule and periodic_tasks.drive(app)
        for name, entry in app.conf.beat_schedule.items()
        if entry.get("task") in facts
        and name not in {timetable.name for timetable in facts[entry["task"]].timetables}
    }
    known = stored.read()[1] if missing else {}
    noted = {
        name: watch for name, watch in known.items() if watch.timing is None and watch.watched_since
    }
    new = [
        Watch(name, task, None, None, now) for name, task in missing.items() if name not in known
    ]
    _save_soon(new)
    return [noted[name]._replace(task=task) for name, task in missing.items() if name in noted]


def _save_soon(watches: list[Watch]) -> None:
    """Without a worker there is no sweeper to note a new schedule, and it would never look late."""
    if watches:
        busy = database.open_transaction()
        _when_committed(lambda: stored.save(watches), busy.alias if busy else None)


def reconcile(task: str | None = None) -> None:
    """Note new and changed schedules, and drop the parked ticks of those switched off."""
    if not periodic_tasks.installed():
        return
    # The watches first, so that a schedule created meanwhile is not taken for a deleted one.
    now, known = stored.read(task)
    entries = periodic_tasks.read([task] if task else stored.known_tasks())
    watches = _Watches(known, now)
    switched_off = []
    for entry in entries:
        watch, old = watches.follow(entry), known.get(entry.name)
        # Beat itself disables a one-off as it sends the only tick there will ever be.
        if old and old.timing != DISABLED and not entry.enabled and not entry.one_off:
            switched_off.append(watch)

    # By its timing, which includes the row's id, a renamed schedule is told from a deleted one.
    names = {_timing(entry): entry.name for entry in entries}
    present = {entry.name for entry in entries}
    gone = [w for w in known.values() if w.name not in present and w.timing is not None]
    for old in gone:
        if old.timing and old.timing in names:
            stored.rename_ticks(old, names[old.timing])
        else:
            switched_off.append(old)
    if switched_off:
        _drop_ticks(switched_off, {entry.task for entry in entries if entry.enabled})
    # Last, so that whatever is cut short is done again by the next pass.
    stored.save(watches.changed, deleted=gone)


def connect() -> None:
    for signal in (post_save, post_delete):
        signal.connect(_on_change, sender=periodic_tasks.model("PeriodicTask"))
    post_save.connect(_on_bulk_change, sender=periodic_tasks.model("PeriodicTasks"))


class _Watches:
    """Brings the stored watches in line with the entries, and collects those that differ."""

    def __init__(self, known: dict[str, Watch], now: float) -> None:
        self._known, self._now = known, now
        self._by_timing = {watch.timing: watch for watch in known.values() if watch.timing}
        self.changed: list[Watch] = []

    def follow(self, entry: Entry) -> Watch:
        watch = self._current(entry)
        if watch != self._known.get(entry.name):
            self.changed.append(watch)
        return watch

    def _current(self, entry: Entry) -> Watch:
        timing = _timing(entry) if entry.enabled else DISABLED
        old = self._known.get(entry.name)
        if old and (old.timing, old.task) == (timing, entry.task):
            return old
        if renamed := self._by_timing.get(timing):
            return renamed._replace(name=entry.name)
        arrived_at = old and old.arrived_at
        if old and old.timing is not None:
            since = max(self._now, 0 if entry.sent_at else entry.changed_at)
        elif arrived_at:
            since = min(arrived_at, entry.changed_at)
        elif entry.sent_at:
            # Never seen before: this once, beat's word is all there is.
            since = arrived_at = min(self._now, entry.sent_at)
        else:
            since = entry.changed_at
        return Watch(entry.name, entry.task, arrived_at, timing, since)


def _timing(entry: Entry) -> str:
    starts_at = entry.timing and entry.timing.starts_at
    return digest(entry.id, entry.task, entry.description, entry.one_off, starts_at)


def _drop_ticks(switched_off: list[Watch], still_scheduled: set[str]) -> None:
    ticks = stored.parked_ticks()
    unwanted = [tick for w in switched_off for tick in ticks.get((w.task, w.name), ())]
    cancel_calls(unwanted, StreakEnd.DISABLED)
    # A streak also stays open after a failed run, when there is no tick to drop.
    unscheduled = {watch.task for watch in switched_off} - still_scheduled
    for task in unscheduled & stored.tasks_in_a_streak():
        follow_up(stored.close_streak(task))


def _on_change(instance: Any, using: str, raw: bool = False, **_: Any) -> None:
    # Beat sets `no_changes` when it only saves its run count.
    if not (raw or (instance.no_changes and instance.enabled)):
        _when_committed(partial(_reconcile_if_guarded, instance.task), using)


def _reconcile_if_guarded(task: str) -> None:
    if task in guarded_tasks():
        with database.main.kept_open():
            reconcile(task)


def _on_bulk_change(using: str, raw: bool = False, **_: Any) -> None:
    """The admin's actions say only that something has changed."""
    if not raw:
        _when_committed(_reconcile_if_a_tick_is_at_stake, using)


def _reconcile_if_a_tick_is_at_stake() -> None:
    """It could be woken before the next sweep. This runs for every edit, so it has to be cheap."""
    if ticks := stored.parked_ticks(borrow=True):
        entries = periodic_tasks.read({task for task, _ in ticks})
        if ticks.keys() - {(e.task, e.name) for e in entries if e.enabled or e.one_off}:
            with database.main.kept_open():
                reconcile()


def _when_committed(work: Callable[[], object], using: str | None) -> None:
    """Sweepers make up for whatever fails here, so it never fails the caller."""

    def attempt() -> None:
        with suppress(StoreUnavailableError):
            work()

    if using is None:
        attempt()
    else:
        transaction.on_commit(attempt, using=using, robust=True)
