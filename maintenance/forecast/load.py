"""How much of each lease's time the queue and the schedules ask for."""

from collections import defaultdict
from math import ceil, inf
from typing import NamedTuple

from maintenance.rules.stages import Stage
from maintenance.rules.window import window_from

from .scenario import Scenario, Series, job_label, largest

#: Over less than a day, one nightly job would make its lease look overloaded.
SHORTEST_SPAN = 86400.0


class Load(NamedTuple):
    lease: str
    slots: int
    shares: dict[str, float]  # by job: the part of the lease that it asks for
    is_sure: bool  # or else it may be higher

    @property
    def total(self) -> float:
        return sum(self.shares.values())

    @property
    def overloaded(self) -> bool:
        return round(self.total, 3) > 1

    @property
    def verdict(self) -> str:
        return "overloaded" if self.overloaded else "ok" if self.is_sure else "unsure"

    @property
    def largest(self) -> dict[str, float]:
        return largest(self.shares)


def loads(scenario: Scenario) -> list[Load]:
    """Highest first. It is arithmetic, so it holds however far the simulation got."""
    now = scenario.now
    span = max(scenario.end - now, SHORTEST_SPAN)
    counts: dict[object, int] = {}
    wanted = []
    for series in scenario.series:
        options = series.tick.options
        # Many schedules share their timing, and a crontab's ticks have to be counted one by one.
        key = series.schedule.timing or id(series), series.first_at, options
        if key not in counts:
            counts[key] = _runs(series, now + span)
        wanted.append((series.tick, counts[key]))
    # A tick that is here already is one of its series, which is counted in full.
    scheduled = {series.tick.origin.twin for series in scenario.series}
    unread = dict(scenario.unread)
    wanted += [
        (call, 1 + unread.pop(call.job.id, 0))
        for call in scenario.calls
        if call.stage != Stage.EXPIRED and call.origin.twin not in scheduled
    ]

    shares = defaultdict[str, dict[str, float]](lambda: defaultdict(float))
    unsure = set(scenario.doubts)
    for call, runs in wanted:
        pace = scenario.paces.get(call.job.id)
        if runs and not pace:
            unsure.update(call.leases)
        # One long run cannot take more than its slot.
        seconds = runs * min(pace.work, span) if pace else 0
        for lease in call.leases:
            shares[lease][job_label(call)] += seconds / span / scenario.slots(lease)
    found = [
        Load(lease, scenario.slots(lease), own, unsure.isdisjoint(["", lease]))
        for lease, own in shares.items()
    ]
    return sorted(found, key=lambda load: (-load.total, load.lease))


def _runs(series: Series, end: float) -> int:
    """How many of its ticks would run on a free lease."""
    schedule, options = series.schedule, series.tick.options
    window, gap = window_from(options.window), options.min_interval or 0
    if schedule.every and not schedule.one_off:
        end = min(end, schedule.expires_at or inf)
        every = schedule.every * max(1, ceil(gap / schedule.every))
        openings = window.openings(series.first_at, end) if window else [(series.first_at, end)]
        runs = counted = 0
        for opens, closes in openings:
            before, by_then = (
                ceil((x - series.first_at) / every) for x in (opens, min(closes, end))
            )
            # The ticks that come while its window is closed replace each other.
            runs, counted = runs + (before > counted) + max(0, by_then - before), by_then
        return runs
    runs, next_at = 0, -inf
    for moment in series.moments(end):
        if moment >= next_at:
            closed = window and not window.is_open(moment)
            runs += 1
            next_at = max(moment + gap, window.next_change(moment) + 1 if window and closed else 0)
    return runs
