"""When a schedule's next tick is owed, going by when its last one reached a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

#: Beat's clock is not the database's. A tick up to this early may be the one about to be due.
_EARLY_SECONDS = 15 * 60
_PUNCTUAL_SECONDS = 60

#: Gives the first due time later than a moment, or infinity.
Calendar = Callable[[float], float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """Exactly one of `every`, `calendar` and `at` is set."""

    every: float | None = None
    calendar: Calendar | None = None
    at: float | None = None
    starts_at: float | None = None
    expires_at: float | None = None
    one_off: bool = False


def next_due(
    timing: Timing, watched_since: float, arrived_at: float | None, now: float
) -> float | None:
    """None if no tick is owed. Nothing is owed from before the timing was first seen."""
    if timing.one_off or timing.at is not None:
        due = _following(timing, watched_since, None)
        if arrived_at is not None and arrived_at > max(watched_since, due - _EARLY_SECONDS):
            return None
    else:
        due = _following(timing, watched_since, arrived_at)
    # Expired is disabled, whether or not beat has got round to saying so.
    return due if max(due, now) < (timing.expires_at or inf) else None


def _following(timing: Timing, watched_since: float, arrived_at: float | None) -> float:
    earliest = max(watched_since, timing.starts_at or -inf)
    last = arrived_at or -inf
    if timing.calendar:
        due = timing.calendar(max(earliest, last))
        if last >= watched_since:
            due = _past_early_ticks(timing.calendar, last, due)
        return due
    if timing.every is None:
        return max(earliest, timing.at or -inf)
    if timing.starts_at is not None:
        return max(earliest, last + timing.every)  # the first tick comes at the start itself
    return max(earliest, last) + timing.every


def _past_early_ticks(calendar: Calendar, arrived_at: float, due: float) -> float:
    """A tick that came just before a long gap, and not on time, was the one due before that gap."""
    moment = due
    if moment > arrived_at + _EARLY_SECONDS or calendar(arrived_at - _PUNCTUAL_SECONDS) < due:
        return due
    while moment <= arrived_at + _EARLY_SECONDS:
        following = calendar(moment)
        if following - moment > _EARLY_SECONDS:
            return following
        moment = following
    return due
