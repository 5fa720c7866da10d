"""Reads django-celery-beat's tables, with the meaning that beat itself gives them."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from math import inf
from operator import attrgetter
from typing import Any

from celery import Celery
from celery.schedules import crontab, crontab_parser, solar
from django.apps import apps
from django.conf import settings
from django.db import router
from django.db.models import CharField, ExpressionWrapper, F
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse
from kombu.utils.imports import symbol_by_name

from maintenance.celery import apps as celery_apps
from maintenance.celery.incoming import SCHEDULE_HEADER, TICK_HEADER
from maintenance.exceptions import OperationError
from maintenance.rules.schedules import Calendar, Schedule
from maintenance.rules.window import crontab_text, window_from
from maintenance.times import local
from maintenance.values import utc
from maintenance.wording import plural

_CRON_FIELDS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
_COLUMNS = ("id", "name", "task", "enabled", "last_run_at", "date_changed")
_TIMING = (
    *("one_off", "start_time", "expires", "interval__every", "interval__period"),
    *(f"crontab__{field}" for field in _CRON_FIELDS),
    *("solar__event", "solar__latitude", "solar__longitude", "clocked__clocked_time", "zone"),
)
_TIMING_FIELDS = attrgetter(
    *("timing", "one_off", "every", "calendar", "at", "starts_at", "expires_at", "description")
)
_ROUTING = ("queue", "exchange", "routing_key", "priority")
#: What reading a schedule raises for a missing `ephem`, an unknown zone or an invalid value.
_UNREADABLE = (
    ImportError,
    LookupError,
    OverflowError,
    TypeError,
    ValueError,
    crontab_parser.ParseException,
)


def installed() -> bool:
    return apps.is_installed("django_celery_beat")


def drive(app: Celery) -> bool:
    """Whether this app's beat takes its schedules from these tables."""
    if not installed():
        return False
    database_scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    try:
        scheduler = symbol_by_name(app.conf.beat_scheduler, {"django": database_scheduler})
    except (AttributeError, ImportError, ValueError):
        return False
    return issubclass(scheduler, symbol_by_name(database_scheduler))


def scheduled_elsewhere() -> set[str]:
    """The tasks in `beat_schedule` of apps whose beat does not use these tables."""
    return {
        entry.get("task")
        for app in celery_apps.loaded()
        if app.conf.beat_schedule and not drive(app)
        for entry in app.conf.beat_schedule.values()
    }


def model(name: str) -> Any:
    return apps.get_model("django_celery_beat", name)


def _rows() -> Any:
    # A replica that lags would show a new schedule as a deleted one.
    periodic_task = model("PeriodicTask")
    return periodic_task.objects.using(router.db_for_write(periodic_task))


def read(tasks: Collection[str] | None = None) -> list[Schedule]:
    """The schedules of these tasks, or all, in one query. Their calls are not read."""
    # The zone is read as text, because its field fails the whole query on one unknown zone.
    zone = ExpressionWrapper(F("crontab__timezone"), output_field=CharField())
    rows = _rows() if tasks is None else _rows().filter(task__in=tasks)
    zone_aware = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
    timings: dict[tuple[Any, ...], tuple[tuple[Any, ...], str]] = {}
    schedules = []
    for row in rows.annotate(zone=zone).values_list(*_COLUMNS, *_TIMING):
        key, name, task, enabled, sent, changed = row[:6]
        if (timing := timings.get(row[6:])) is None:
            timed = read_timing(_timing_text(row[6:], zone_aware=zone_aware))
            timing = timings[row[6:]] = _TIMING_FIELDS(timed), timed.error
        sent_at = sent.timestamp() if sent and zone_aware else _moment(sent)
        changed_at = changed.timestamp()
        if changed.tzinfo is None:  # Django writes it as local time, and beat reads it as UTC
            changed_at = max(changed_at, _moment(changed) or 0)
        schedule = Schedule(key, name, task, enabled, sent_at, changed_at, *timing[0])
        if timing[1]:
            schedule.error = f"the schedule `{name}` cannot be read: {timing[1]}"
            schedule.description = schedule.error
        schedules.append(schedule)
    return sorted(schedules, key=attrgetter("name"))


def sent_by(schedules: Collection[Schedule]) -> dict[int, dict[str, Any]]:
    """By id, the columns that say what each sends. A row that has been deleted is left out."""
    if not (ids := [schedule.id for schedule in schedules]):
        return {}
    # A range, because a list of ids could pass SQLite's limit on parameters.
    rows = _rows().filter(pk__range=(min(ids), max(ids)), task__in={s.task for s in schedules})
    columns = ("id", "task", "args", "kwargs", "headers", "expire_seconds", *_ROUTING)
    return {row["id"]: row for row in rows.values(*columns)}


def arguments_in(row: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """A row's args, kwargs and headers. Raises `TypeError` or `ValueError` if it cannot."""
    headers = dict(json.loads(row["headers"] or "{}"))
    for header in (SCHEDULE_HEADER, TICK_HEADER):
        headers.pop(header, None)
    return list(json.loads(row["args"] or "[]")), dict(json.loads(row["kwargs"] or "{}")), headers


def without_a_row(tasks: Collection[str], schedules: list[Schedule]) -> dict[str, str]:
    """By name, the task of each `beat_schedule` entry that beat should have made a row for."""
    present = {(schedule.name, schedule.task) for schedule in schedules}
    return {
        name: entry["task"]
        for app in celery_apps.loaded()
        if app.conf.beat_schedule and drive(app)
        for name, entry in app.conf.beat_schedule.items()
        if entry.get("task") in tasks and (name, entry["task"]) not in present
    }


def disabled() -> dict[str, str]:
    """By name, the task of each disabled schedule."""
    return dict(_rows().filter(enabled=False).values_list("name", "task"))


def call_of(task: str, schedule_id: int) -> tuple[str, list[Any], dict[str, Any], dict[str, Any]]:
    """A schedule's name, and the args, kwargs and options that send its call but not as a tick."""
    row = _rows().filter(pk=schedule_id).first()
    if row is None or row.task != task:
        raise OperationError("That schedule no longer sends this task.")
    try:
        args, kwargs, headers = arguments_in(vars(row))
    except (TypeError, ValueError):
        raise OperationError("The arguments or headers of that schedule cannot be read.") from None
    routing = {key: value for key in _ROUTING if (value := getattr(row, key)) not in (None, "")}
    return row.name, args, kwargs, {**routing, "headers": headers}


def calls_of(task: str) -> list[tuple[Any, ...]]:
    """Everything that `call_of` reads, for each of the task's schedules."""
    if not installed():
        return []
    fields = ("pk", "name", "args", "kwargs", "headers", *_ROUTING)
    return list(_rows().filter(task=task).order_by("pk").values_list(*fields))


def admin_url(request: HttpRequest, schedule: Schedule) -> str | None:
    """None if this admin site, or this user, has no page for the schedule."""
    permissions = (f"django_celery_beat.{verb}_periodictask" for verb in ("view", "change"))
    if schedule.id and any(map(request.user.has_perm, permissions)):
        with suppress(NoReverseMatch):
            view = "admin:django_celery_beat_periodictask_change"
            return reverse(view, args=[schedule.id], current_app=request.current_app)
    return None


def _timing_text(values: tuple[Any, ...], *, zone_aware: bool) -> str:
    row = dict(zip(_TIMING, values, strict=True))
    if not zone_aware:
        row["zone"] = celery_apps.time_zone()
    plain = (_moment(value) if isinstance(value, datetime) else value for value in row.values())
    return json.dumps(list(plain), default=str, separators=(",", ":"))


@lru_cache(maxsize=4096)
def read_timing(text: str) -> Schedule:
    """A schedule that has only the timing which `Schedule.timing` describes."""
    row = dict(zip(_TIMING, json.loads(text), strict=True))
    try:
        description, when = _timing(row)
    except _UNREADABLE as error:
        return Schedule(timing=text, one_off=row["one_off"], error=str(error) or repr(error))
    return Schedule(
        timing=text,
        one_off=row["one_off"],
        starts_at=row["start_time"],
        expires_at=row["expires"],
        description=description,
        **when,
    )


def _timing(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A description, and the `Schedule` field that says when. The order of precedence is beat's."""
    if (every := row["interval__every"]) is not None:
        period = row["interval__period"]
        seconds = timedelta(**{period: every}).total_seconds()
        return f"every {plural(every, period.removesuffix('s'))}", {"every": seconds}
    if row["crontab__minute"] is not None:
        fields = [row[f"crontab__{field}"] for field in _CRON_FIELDS]
        return f"{' '.join(fields)} ({row['zone']})", {"calendar": _cron(row["zone"], *fields)}
    if event := row["solar__event"]:
        place = (float(row["solar__latitude"]), float(row["solar__longitude"]))
        return f"{event} at {place[0]}, {place[1]}", {"calendar": sun(event, *place)}
    if (at := row["clocked__clocked_time"]) is not None:
        return f"once at {local(at)}", {"at": at}
    raise ValueError("it has no interval, crontab, solar event or clocked time")


@lru_cache(maxsize=4096)
def _cron(zone: str, *fields: str) -> Calendar:
    parsed = crontab(**dict(zip(_CRON_FIELDS, fields, strict=True)))
    return calendar_of(crontab_text(parsed, zone))


def calendar_of(text: str) -> Calendar:
    window = window_from(text)
    if window and window.next_minute(0) == inf:  # Celery refuses this itself only from 5.7
        raise ValueError("its date never occurs")
    if window is None:
        return _next_minute
    # Many schedules share a crontab, and their ticks arrive within the same few minutes.
    after_minute = lru_cache(maxsize=64)(window.next_minute)
    return lambda moment: after_minute(moment - moment % 60)


def _next_minute(moment: float) -> float:
    return (moment // 60 + 1) * 60


@lru_cache(maxsize=4096)
def sun(event: Any, latitude: float, longitude: float) -> Calendar:
    solar(event, latitude, longitude)  # raises if the event or the place is invalid
    return lru_cache(maxsize=8)(partial(_next_solar_event, event, latitude, longitude))


def _next_solar_event(event: Any, latitude: float, longitude: float, moment: float) -> float:
    # Start a little later, since asking at the very time of an event may find that event again.
    start = utc(moment + 2)
    schedule = solar(event, latitude, longitude, nowfun=lambda: start)
    return (start + schedule.remaining_estimate(start)).timestamp()


def _moment(value: datetime | None) -> float | None:
    """Beat takes a naive time for UTC."""
    if value is None:
        return None
    return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
