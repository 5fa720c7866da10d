"""The stated limits, and the checks that every name and duration passes."""

import re
from datetime import timedelta

WAITING_CALLS_PER_TASK = 1_000_000
PARKED_CALL_BYTES = 1024 * 1024
CURSOR_BYTES = 64 * 1024
NAME_LENGTH = 200
LEASES_PER_CALL = 32
#: For at least this long after a call has ended, a redelivered message of it is recognised.
REDELIVERY_SECONDS = 86400

CENTURY = 100 * 365 * 86400
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


class LimitError(ValueError):
    """A call or command is past one of the stated limits."""


def seconds(value: object, what: str, *, zero: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not (0 <= value <= CENTURY and (zero or value > 0)):
        least = "zero or more" if zero else "more than zero"
        given = f"{value / 365 / 86400:.0f} years" if value > CENTURY else f"{value:g} seconds"
        raise ValueError(f"{what} must be {least} and under 100 years, not {given}.")
    return float(value)


def checked_name(name: object, what: str) -> str:
    # The messages leave the name out: it may have been filled from a call's arguments.
    if not isinstance(name, str):
        raise TypeError(f"A {what} must be a string, not {type(name).__name__}.")
    if len(name) > NAME_LENGTH:
        raise LimitError(
            f"A {what} has {len(name):,} characters; the limit is {NAME_LENGTH} per name."
        )
    if not name.strip():
        raise ValueError(f"A {what} cannot be blank.")
    if _UNSTORABLE.search(name):
        raise ValueError(f"A {what} cannot contain a NUL character or an unpaired surrogate.")
    return name


def storable(text: object) -> str:
    """Text that is only ever shown, cut down to what a name column takes."""
    return _UNSTORABLE.sub("\ufffd", str(text)[:NAME_LENGTH])
