"""Durations, times and errors, between what users see and what the rules count in."""

from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

_CENTURY = 100 * 365 * 86400


def seconds(value: object, what: str, *, zero: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not (0 <= value <= _CENTURY and (zero or value > 0)):
        least = "zero or more" if zero else "more than zero"
        given = f"{value / 365 / 86400:.0f} years" if value > _CENTURY else f"{value:g} seconds"
        raise ValueError(f"{what} must be {least} and under 100 years, not {given}.")
    return float(value)


def utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def model_datetime(moment: float) -> datetime:
    """As a `DateTimeField` of this project takes it."""
    if settings.USE_TZ:
        return utc(moment)
    return timezone.make_naive(utc(moment), timezone.get_default_timezone())


def first_line(error: BaseException) -> str:
    """Later lines may quote a statement, and with it parked arguments."""
    return str(error).strip().partition("\n")[0]
