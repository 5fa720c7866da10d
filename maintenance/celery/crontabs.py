"""A window as it is typed on the command line."""

import re
from argparse import ArgumentTypeError

from celery.schedules import ParseException, crontab

_HOURS = re.compile(r"\s*([01]?\d|2[0-3]):00\s*-\s*([01]?\d|2[0-4]):00\s*")
_WINDOWS = "whole hours like 22:00-05:00, or five cron fields like '* 22-23,0-4 * * mon-fri'"


def window(text: str) -> object:
    if hours := _HOURS.fullmatch(text):
        opens, closes = map(int, hours.groups())
        if opens != closes:
            length = (closes - opens) % 24 or 24
            return crontab(hour=[(opens + hour) % 24 for hour in range(length)])
    try:
        minute, hour, day, month, weekday = text.lower().split()
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a window. Give {_WINDOWS}.") from None
    try:
        return crontab(minute, hour, weekday, day, month)
    except (ValueError, ParseException) as error:
        raise ArgumentTypeError(f"{text!r} is not a window: {error}") from None
