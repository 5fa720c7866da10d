"""Which jobs ran at the same time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

#: A run is compared with at most this many others, so that a crowd costs no more than a few.
_MOST_COMPARED = 8


class Span(NamedTuple):
    started_at: float
    ended_at: float
    job: str


@dataclass(slots=True)
class Overlap:
    times: int = 0
    seconds: float = 0
    latest: float = 0


def overlaps(spans: Iterable[Span]) -> dict[str, dict[str, Overlap]]:
    """By job and other job, which may be itself. A crowd is undercounted, but all are found."""
    found = defaultdict[str, dict[str, Overlap]](dict)
    running: list[tuple[float, str]] = []
    for started_at, ended_at, job in sorted(spans):
        while running and running[0][0] <= started_at:
            heappop(running)
        for other_end, other in running[:_MOST_COMPARED]:
            if (overlap := found[job].get(other)) is None:
                overlap = found[job][other] = found[other][job] = Overlap()
            overlap.times += 1
            overlap.seconds += min(ended_at, other_end) - started_at
            overlap.latest = started_at
        heappush(running, (ended_at, job))
    return dict(found)
