"""Durations, rates and moments as people type them, and as the commands and the admin show them."""

import re
from argparse import ArgumentTypeError
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

from django.utils import timezone
from django.utils.dateparse import parse_datetime
from pytimeparse.timeparse import timeparse

from maintenance.wording import duration

from .rules import limits
from .rules.rates import Rate

_DURATIONS = "90s, 10m, 1h30m, '2 hours' or 7d"
_DATES = "2030-01-31, '2030-01-31 18:00' or 2030-01-31T18:00+01:00"
#: Many tools read 3M as months. After hours, as in 1H30M, it can only be minutes.
_MONTHS_OR_MINUTES = re.compile(r"[^hH]*\d\s*M(?![a-zA-Z])")
_RATE = re.compile(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*(?:(?:/|per\b)\s*(\S.*))?", re.IGNORECASE)


class Moment(NamedTuple):
    """A date, or a time before now. Only the database knows when now is."""

    seconds: float
    ago: bool = False

    def at(self, now: float) -> float:
        return now - self.seconds if self.ago else self.seconds


def duration_or_zero(text: str) -> float:
    """A bare number is seconds, as in a task's options. 1:30 is an hour and a half."""
    _refuse_months(text)
    try:
        return limits.seconds(_seconds(text), "A duration", zero=True)
    except TypeError:
        raise ArgumentTypeError(f"{text!r} is not a duration like {_DURATIONS}.") from None
    except ValueError as error:
        raise ArgumentTypeError(error) from None


def positive_duration(text: str) -> float:
    if seconds := duration_or_zero(text):
        return seconds
    raise ArgumentTypeError("The duration must be more than zero.")


def rate(value: object) -> Rate:
    """As Celery's `rate_limit`, where a bare number is per second, but with any period."""
    match = _RATE.fullmatch(str(value))
    if not match or not (starts := float(match[1])):
        raise ValueError(f"{value!r} is not a rate above zero, like '20/s', '100/h' or '500/15m'.")
    period = match[2] or "s"
    try:
        seconds = positive_duration(f"1{period}" if period[0].isalpha() else period)
    except ArgumentTypeError as error:
        raise ValueError(f"{value!r} has no clear period. {error}") from None
    # Only whole calls start, and no period may see more than was asked for.
    return Rate(int(starts), seconds) if starts >= 1 else Rate(1, seconds / starts)


def date(text: str) -> float:
    """Without an offset, it is in the project's `TIME_ZONE`."""
    with suppress(ValueError, OverflowError):
        if parsed := parse_datetime(text.strip().upper().replace(" UTC", "Z")):
            if timezone.is_naive(parsed):
                parsed = timezone.make_aware(parsed, timezone.get_default_timezone())
            return parsed.astimezone(UTC).timestamp()
    raise ArgumentTypeError(f"{text!r} is not a date like {_DATES}.")


def date_or_age(text: str) -> Moment:
    with suppress(ArgumentTypeError):
        return Moment(date(text))
    _refuse_months(text)
    # A bare number is more likely a year, or days, than the seconds it would be taken for.
    if any(map(str.isalpha, text)):
        with suppress(ArgumentTypeError):
            return Moment(duration_or_zero(text.strip().removesuffix("ago")), ago=True)
    raise ArgumentTypeError(f"{text!r} is neither an age like 24h or 7d, nor a date like {_DATES}.")


def local(moment: float, zone: tzinfo | None = None) -> str:
    there = datetime.fromtimestamp(moment, zone or timezone.get_default_timezone())
    return f"{there:%Y-%m-%d %H:%M:%S %Z}"


def exact_time(moment: float) -> str:
    """The moment in the time zone of the present request."""
    return local(moment, timezone.get_current_timezone())


def relative(moment: float | None, now: float) -> str | None:
    if moment is None:
        return None
    return f"in {duration(moment - now)}" if moment > now else f"{duration(now - moment)} ago"


def ago(moment: float | None, now: float) -> str | None:
    """For what has happened, even if that was just after `now` was read."""
    return None if moment is None else f"{duration(max(0, now - moment))} ago"


def _refuse_months(text: str) -> None:
    if _MONTHS_OR_MINUTES.match(text):
        raise ArgumentTypeError(
            f"{text!r} could mean months or minutes. Write days, like 90d, or minutes, like 3m."
        )


def _seconds(text: str) -> object:
    try:
        return float(text)
    except ValueError:
        return timeparse(text.strip(), granularity="minutes")
