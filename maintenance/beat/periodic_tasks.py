"""Reads django-celery-beat's tables, with the meaning that beat itself gives them."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from math import inf
from typing import Any, NamedTuple

from celery import Celery, current_app
from celery.schedules import crontab, crontab_parser, solar
from django.apps import apps
from django.conf import settings
from django.db import router
from django.db.models import CharField, ExpressionWrapper, F
from kombu.utils.imports import symbol_by_name

from maintenance.options import stored_window
from maintenance.rules.schedules import Calendar, Timing
from maintenance.rules.window import window_from
from maintenance.values import utc
from maintenance.wording import plural

_CRON_FIELDS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
_COLUMNS = (
    *("id", "name", "task", "enabled", "one_off", "start_time", "expires"),
    *("last_run_at", "date_changed", "interval__every", "interval__period"),
    *(f"crontab__{field}" for field in _CRON_FIELDS),
    *("solar__event", "solar__latitude", "solar__longitude", "clocked__clocked_time"),
)
#: What beat would meet too: a missing `ephem`, an unknown zone, a value no form has checked.
_UNREADABLE = (
    ImportError,
    LookupError,
    OverflowError,
    TypeError,
    ValueError,
    crontab_parser.ParseException,
)


class Entry(NamedTuple):
    """A `PeriodicTask`."""

    id: int
    name: str
    task: str
    enabled: bool
    one_off: bool
    description: str
    timing: Timing | None  # None if it cannot be read; `description` then says why
    sent_at: float | None  # when beat last sent it, whether or not that reached a worker
    changed_at: float  # where beat counts from until it has sent it


def installed() -> bool:
    return apps.is_installed("django_celery_beat")


def drive(app: Celery) -> bool:
    """Whether they are what this app's beat goes by."""
    if not installed():
        return False
    database_scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    try:
        scheduler = symbol_by_name(app.conf.beat_scheduler, {"django": database_scheduler})
    except (AttributeError, ImportError, ValueError):
        return False
    return issubclass(scheduler, symbol_by_name(database_scheduler))


def model(name: str) -> Any:
    return apps.get_model("django_celery_beat", name)


def everything() -> Any:
    # A replica that lags would show a new schedule as a deleted one.
    periodic_task = model("PeriodicTask")
    return periodic_task.objects.using(router.db_for_write(periodic_task))


def read(tasks: Collection[str]) -> list[Entry]:
    """The schedules of these tasks, in one query."""
    wanted = set(tasks)
    # As text, because the field raises for the whole query at one zone that it does not know.
    zone = ExpressionWrapper(F("crontab__timezone"), output_field=CharField())
    rows = everything().filter(task__in=wanted).order_by("name").values(*_COLUMNS, zone=zone)
    zone_aware = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
    # MySQL also matches another letter case.
    return [_entry(row, zone_aware=zone_aware) for row in rows if row["task"] in wanted]


def _entry(row: dict[str, Any], *, zone_aware: bool) -> Entry:
    if not zone_aware:
        row["zone"] = str(current_app.conf.timezone or "UTC")
    try:
        description, rhythm = _rhythm(row)
        starts_at, expires_at = _moment(row["start_time"]), _moment(row["expires"])
        timing = Timing(
            **rhythm, starts_at=starts_at, expires_at=expires_at, one_off=row["one_off"]
        )
    except _UNREADABLE as error:
        description, timing = f"the schedule `{row['name']}` cannot be read: {error}", None
    sent, changed = row["last_run_at"], row["date_changed"]
    return Entry(
        id=row["id"],
        name=row["name"],
        task=row["task"],
        enabled=row["enabled"],
        one_off=row["one_off"],
        description=description,
        timing=timing,
        sent_at=sent.timestamp() if sent and zone_aware else _moment(sent),
        # Without USE_TZ, Django writes it as local time, and beat reads it as UTC.
        changed_at=max(changed.timestamp(), _moment(changed) or 0),
    )


def _rhythm(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """In beat's order of precedence."""
    if (every := row["interval__every"]) is not None:
        period = row["interval__period"]
        seconds = timedelta(**{period: every}).total_seconds()
        return f"every {plural(every, period.removesuffix('s'))}", {"every": seconds}
    if row["crontab__minute"] is not None:
        fields = [row[f"crontab__{field}"] for field in _CRON_FIELDS]
        return f"{' '.join(fields)} ({row['zone']})", {"calendar": _cron(row["zone"], *fields)}
    if event := row["solar__event"]:
        place = (float(row["solar__latitude"]), float(row["solar__longitude"]))
        return f"{event} at {place[0]}, {place[1]}", {"calendar": _sun(event, *place)}
    if (at := _moment(row["clocked__clocked_time"])) is not None:
        return f"once at {utc(at).isoformat(timespec='seconds')}", {"at": at}
    raise ValueError("it has no interval, crontab, solar event or clocked time")


@lru_cache(maxsize=4096)
def _cron(zone: str, *fields: str) -> Calendar:
    parsed = crontab(**dict(zip(_CRON_FIELDS, fields, strict=True)))
    window = window_from(stored_window(parsed, zone))
    if window and window.next_minute(0) == inf:  # Celery refuses this itself only from 5.7
        raise ValueError("its date never occurs")
    return lru_cache(maxsize=8)(window.next_minute) if window else _next_minute


def _next_minute(moment: float) -> float:
    return (moment // 60 + 1) * 60


@lru_cache(maxsize=4096)
def _sun(event: Any, latitude: float, longitude: float) -> Calendar:
    solar(event, latitude, longitude)  # raises what is wrong with them
    return lru_cache(maxsize=8)(partial(_next_solar_event, event, latitude, longitude))


def _next_solar_event(event: Any, latitude: float, longitude: float, moment: float) -> float:
    # A moment on, since asking at the very time of an event may find that event again.
    start = utc(moment + 2)
    schedule = solar(event, latitude, longitude, nowfun=lambda: start)
    return (start + schedule.remaining_estimate(start)).timestamp()


def _moment(value: datetime | None) -> float | None:
    """Beat takes a naive time for UTC."""
    if value is None:
        return None
    return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
