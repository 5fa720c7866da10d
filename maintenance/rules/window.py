"""The minutes in which a run may start."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from math import inf
from operator import attrgetter
from zoneinfo import ZoneInfo

# The rarest date, 29 February on a given weekday, comes round within 40 years.
_HORIZON_MINUTES = 40 * 366 * 24 * 60
_SIZES = (60, 24, 7, 31, 12)
_CRON_FIELDS = attrgetter("minute", "hour", "day_of_week", "day_of_month", "month_of_year")


class Window:
    """Cron fields read on the wall clock of one time zone."""

    def __init__(self, text: str) -> None:
        zone, *fields = json.loads(text)
        self._zone = ZoneInfo(zone)
        self._minutes, self._hours, self._weekdays, self._days, self._months = map(set, fields)

    def is_open(self, moment: float) -> bool:
        return self._look(int(moment // 60))[0]

    def next_change(self, moment: float) -> float:
        """When it next closes if it is open, or opens if it is closed."""
        return _next_change(self, int(moment // 60))

    def next_minute(self, moment: float) -> float:
        """The start of the first open minute after `moment`: when a crontab would next fire."""
        start = (moment // 60 + 1) * 60
        while start != inf:
            if not self.is_open(start):
                start = self.next_change(start)
            elif datetime.fromtimestamp(start, self._zone).fold:
                start += 60  # beat does not repeat the hour that autumn repeats
            else:
                break
        return start

    def openings(self, since: float, until: float) -> Iterator[tuple[float, float]]:
        """Each open stretch that meets the range; the first is cut at `since`."""
        start = since if self.is_open(since) else self.next_change(since)
        while start < until:
            end = self.next_change(start)
            yield start, end
            start = self.next_change(end) if end < until else inf

    def _look(self, minute: int) -> tuple[bool, int]:
        """Whether this minute is open, and for how many minutes that is sure to last."""
        local = datetime.fromtimestamp(minute * 60, self._zone)
        rest_of_hour = 60 - local.minute
        if not (
            local.month in self._months
            and local.day in self._days
            and local.isoweekday() % 7 in self._weekdays
        ):
            # Stop short of midnight: a daylight-saving change may shorten the day.
            return False, rest_of_hour + 60 * max(0, 21 - local.hour)
        if local.hour not in self._hours:
            return False, rest_of_hour
        return local.minute in self._minutes, rest_of_hour if len(self._minutes) == 60 else 1


@lru_cache(maxsize=1024)
def _next_change(window: Window, start: int) -> float:
    minute = start
    was_open, step = window._look(minute)
    while minute - start < _HORIZON_MINUTES:
        minute += step
        is_open, step = window._look(minute)
        if is_open != was_open:
            return minute * 60.0
    return inf


def window_text(zone: str, *fields: Iterable[int]) -> str:
    """The stored form, from minutes, hours, weekdays, days and months. Empty if always open."""
    values = [sorted(field) for field in fields]
    if tuple(map(len, values)) == _SIZES:
        return ""
    return json.dumps([zone, *values], separators=(",", ":"))


def crontab_text(crontab: object, zone: str) -> str:
    """The stored form of a Celery `crontab`."""
    return window_text(zone, *_CRON_FIELDS(crontab))


def in_zone(text: str, zone: str) -> str:
    return text and window_text(zone, *json.loads(text)[1:])


@lru_cache(maxsize=1024)
def window_from(text: str) -> Window | None:
    return Window(text) if text else None
