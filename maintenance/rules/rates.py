"""How often a lease may be taken: a count of starts in any sliding period."""

from collections.abc import Callable
from typing import NamedTuple

#: Starts this close together, as a part of the period, count as if all were at the latest one.
#: That keeps a log small whatever the rate, and costs at most this part of the allowance.
_RESOLUTION = 1 / 200


class Rate(NamedTuple):
    starts: int
    seconds: float

    @property
    def gap(self) -> float:
        return self.seconds / self.starts


Rates = Callable[[str], Rate | None]


def no_rates(lease: str) -> None:
    return None


class StartLog(NamedTuple):
    """A rated lease's latest starts."""

    entries: tuple[tuple[float, int], ...] = ()  # a time and a count, oldest first
    matters_until: float = 0

    def recent(self, rate: Rate, now: float) -> list[tuple[float, int]]:
        return [(at, count) for at, count in self.entries if at + rate.seconds > now]

    def used(self, rate: Rate, now: float) -> int:
        return sum(count for _, count in self.recent(rate, now))

    def freed_at(self, wanted: int, rate: Rate, now: float) -> float:
        """When this many of the starts will have left the period, at the earliest."""
        for at, count in self.recent(rate, now):
            wanted -= count
            if wanted <= 0:
                return at + rate.seconds
        return now + rate.seconds  # it takes starts that have yet to happen

    def with_start(self, rate: Rate, now: float) -> "StartLog":
        entries, step, count = self.recent(rate, now), rate.seconds * _RESOLUTION, 1
        # The database's clock may have been set back, and the log has to stay in order.
        if entries and entries[-1][0] // step >= now // step:
            at, earlier = entries.pop()
            now, count = max(at, now), earlier + 1
        return StartLog((*entries, (now, count)), now + rate.seconds)
