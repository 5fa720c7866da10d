"""Reads django-celery-beat's schedules, where it is installed, and follows their changes.

Its own `last_run_at` and `date_changed` move whenever beat sends a tick, with or without a worker.
So lateness is counted from the last tick that arrived, or from when the timing was first seen.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from celery import current_app
from celery.schedules import crontab, crontab_parser
from django.apps import apps
from django.conf import settings
from django.db import transaction
from django.db.models.signals import post_delete, post_save

from .courier.delivery import follow_up
from .exceptions import StoreUnavailableError
from .models import Schedule, Task
from .options import stored_window
from .rules.records import StreakEnd, digest
from .rules.states import Timetable
from .rules.timetables import Timing, next_due
from .rules.window import window_from
from .store import lines, watchlist
from .store.session import Session
from .values import utc
from .worker.discovery import guarded_tasks
from .worker.sweeping import cancel_calls

_KINDS = ("interval", "crontab", "solar", "clocked")


class _Entry(NamedTuple):
    id: int
    name: str
    task: str
    enabled: bool
    one_off: bool
    start_time: datetime | None
    expires: datetime | None
    last_run_at: datetime | None
    date_changed: datetime | None
    interval_id: int | None
    crontab_id: int | None
    solar_id: int | None
    clocked_id: int | None


class _Rule(NamedTuple):
    """An interval, crontab, solar or clocked row."""

    description: str
    timing: dict[str, Any]
    error: str = ""


def timetables(tasks: Collection[str], now: float) -> dict[str, list[Timetable]]:
    """The schedules of these tasks, in a fixed number of queries."""
    found: dict[str, list[Timetable]] = {}
    if not apps.is_installed("django_celery_beat"):
        return found
    entries = _entries(task__in=tasks)
    rules = _rules(entries)
    watched = _watched(task__in=tasks)
    changes = []
    for entry in entries:
        rule, known = rules[entry.id], watched.get(entry.name)
        due_at, error = None, rule.error
        if entry.enabled and not error:
            watch = _watch(entry, rule, known, now)
            if watch != known:
                changes.append(watch)
            timing = Timing(
                **rule.timing,
                starts_at=_moment(entry.start_time),
                expires_at=_moment(entry.expires),
                one_off=entry.one_off,
            )
            due_at = next_due(timing, watch.watched_since or now, watch.arrived_at)
        error = error if entry.enabled else ""
        timetable = Timetable(entry.id, entry.name, rule.description, entry.enabled, due_at, error)
        found.setdefault(entry.task, []).append(timetable)
    # Without a worker there is no sweeper to note a new schedule, and it would never look late.
    if changes and not lines.open_transaction():
        with suppress(StoreUnavailableError):
            watchlist.watch(changes)
    return found


def reconcile(task: str | None = None) -> None:
    """Note new and changed schedules, and drop the parked ticks of those switched off."""
    if not apps.is_installed("django_celery_beat"):
        return
    tasks = [task] if task else list(Task.objects.values_list("name", flat=True))
    # Read in this order, so that a schedule created meanwhile is not taken for a deleted one.
    watched = _watched(task__in=tasks)
    found = timetables(tasks, lines.main.run(Session.now))
    one_offs = {entry.name for entry in _entries(task__in=tasks, one_off=True, enabled=False)}
    enabled = {t.name: t.enabled for timetables_ in found.values() for t in timetables_}
    for watch in watched.values():
        if not enabled.get(watch.name) and watch.timing is not None:
            deleted = watch.name not in enabled
            # Beat itself disables a one-off as it sends the only tick there will ever be.
            if deleted or watch.name not in one_offs:
                cancel_calls(watchlist.parked_ticks(watch), StreakEnd.DISABLED)
                if watch.timing and not any(t.enabled for t in found.get(watch.task, ())):
                    follow_up(watchlist.close_streak(watch))
            if deleted or watch.timing:
                watchlist.unwatch(watch, deleted=deleted)


def connect() -> None:
    for signal in (post_save, post_delete):
        signal.connect(_on_change, sender=_model("PeriodicTask"))


def _on_change(instance: Any, using: str, raw: bool = False, **_: Any) -> None:
    # Beat sets `no_changes` when it only saves its run count.
    if raw or (instance.no_changes and instance.enabled):
        return
    task = instance.task

    def follow() -> None:
        if task in guarded_tasks():
            with suppress(StoreUnavailableError):
                reconcile(task)

    transaction.on_commit(follow, using=using, robust=True)


def _model(name: str) -> Any:
    return apps.get_model("django_celery_beat", name)


def _entries(**filters: Any) -> list[_Entry]:
    rows = _model("PeriodicTask").objects.filter(**filters).order_by("name")
    # MySQL would also match another letter case.
    tasks = set(filters["task__in"])
    return [e for e in map(_Entry._make, rows.values_list(*_Entry._fields)) if e.task in tasks]


def _watched(**filters: Any) -> dict[str, watchlist.Watch]:
    rows = Schedule.objects.filter(**filters).values_list(*watchlist.Watch._fields)
    return {watch.name: watch for watch in map(watchlist.Watch._make, rows)}


def _watch(
    entry: _Entry, rule: _Rule, known: watchlist.Watch | None, now: float
) -> watchlist.Watch:
    timing = digest(rule.description, entry.one_off, _moment(entry.start_time))
    if known and known.timing == timing:
        return known
    since = now
    if known is None or known.timing is None:
        # Never later than an arrival on record, or that tick would seem to be from before.
        moments = (_moment(entry.last_run_at or entry.date_changed), known and known.arrived_at)
        since = min(now, *filter(None, moments), inf)
    return watchlist.Watch(entry.name, entry.task, known and known.arrived_at, timing, since)


def _rules(entries: list[_Entry]) -> dict[int, _Rule]:
    rules = {entry.id: _Rule("", {}, f"{entry.name} has no schedule") for entry in entries}
    for kind in reversed(_KINDS):
        ids = {entry.id: getattr(entry, f"{kind}_id") for entry in entries}
        rows = _model(f"{kind}schedule").objects.filter(pk__in=set(ids.values()) - {None})
        by_id = {row.pk: _rule(kind, row) for row in rows}
        rules.update({entry: by_id[row] for entry, row in ids.items() if row in by_id})
    return rules


def _rule(kind: str, row: Any) -> _Rule:
    try:
        if kind == "interval":
            every = row.schedule.run_every.total_seconds()
            return _Rule(f"every {row.every} {row.period}", {"every": every})
        if kind == "clocked":
            at = _moment(row.clocked_time) or 0
            return _Rule(f"once at {utc(at).isoformat(timespec='seconds')}", {"at": at})
        if kind == "solar":
            return _Rule(f"{row.event} at {row.latitude}, {row.longitude}", {"after": _solar(row)})
        aware = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
        zone = str(row.timezone if aware else current_app.conf.timezone or "UTC")
        fields = (row.minute, row.hour, row.day_of_month, row.month_of_year, row.day_of_week)
        return _Rule(f"{' '.join(fields)} ({zone})", {"after": _cron(zone, *fields)})
    except (ImportError, ValueError, crontab_parser.ParseException) as error:
        return _Rule(kind, {}, f"its {kind} schedule cannot be read: {error}")


@lru_cache(maxsize=4096)
def _cron(
    zone: str, minute: str, hour: str, day: str, month: str, weekday: str
) -> Callable[[float], float]:
    parsed = crontab(minute, hour, day_of_month=day, month_of_year=month, day_of_week=weekday)
    window = window_from(stored_window(parsed, zone))
    return window.next_minute if window else lambda moment: (moment // 60 + 1) * 60


def _solar(row: Any) -> Callable[[float], float]:
    schedule = row.schedule

    def after(moment: float) -> float:
        # A minute on, since asking at the very moment of an event may find that event again.
        start = utc(moment + 60)
        schedule.nowfun = lambda: start
        return float((start + schedule.remaining_estimate(start)).timestamp())

    return after


def _moment(value: datetime | None) -> float | None:
    if value is None:
        return None
    # Without USE_TZ, beat compares naive times as UTC only if it is told not to be zone aware.
    if value.tzinfo is None and not getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True):
        return value.replace(tzinfo=UTC).timestamp()
    return value.timestamp()
