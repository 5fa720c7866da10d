"""When a schedule's next tick is owed, going by when its last one reached a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

#: Beat's clock is not the database's. A tick up to this early is taken for the one about to be due.
_EARLY_SECONDS = 15 * 60


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """Exactly one of `every`, `after` and `at` is set."""

    every: float | None = None
    after: Callable[[float], float] | None = None  # the first due time later than a moment
    at: float | None = None
    starts_at: float | None = None
    expires_at: float | None = None
    one_off: bool = False


def next_due(timing: Timing, watched_since: float, arrived_at: float | None) -> float | None:
    arrived = arrived_at is not None and arrived_at >= watched_since
    if arrived and (timing.one_off or timing.at is not None):
        return None
    last = max(watched_since, arrived_at or -inf)
    not_started = timing.starts_at is not None and timing.starts_at > last + (
        _EARLY_SECONDS if arrived else 0
    )
    start = max(last, timing.starts_at or -inf)
    if timing.after:
        due = timing.after(start)
        if arrived and not not_started and due != inf:
            following = timing.after(due)
            if due - last < min(_EARLY_SECONDS, (following - due) / 4):
                due = following
    elif timing.every is not None:
        first = not arrived and timing.starts_at is not None and timing.starts_at > last
        due = start if first or not_started else start + timing.every
    else:
        due = max(start, timing.at or -inf)
    return due if due < (timing.expires_at or inf) else None
