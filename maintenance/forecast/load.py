"""How much of each lease's time, or of its rate, the queue and the schedules ask for."""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil, inf
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.stages import Stage
from maintenance.rules.window import window_from

from .scenario import Scenario, Series, job_label

#: Over less than a day, one nightly job would make its lease look overloaded.
SHORTEST_SPAN = 86400.0


class Load(NamedTuple):
    lease: str
    slots: int
    shares: dict[str, float]  # by job: the part of the lease that it asks for
    is_sure: bool  # or else it may be higher
    of_rate: bool  # its rate is tighter than its slots, and these are parts of that

    @property
    def total(self) -> float:
        return sum(self.shares.values())

    @property
    def overloaded(self) -> bool:
        return round(self.total, 3) > 1

    @property
    def verdict(self) -> str:
        return "overloaded" if self.overloaded else "ok" if self.is_sure else "unsure"


class _Demand(NamedTuple):
    call: Call
    runs: int
    overlapping: bool  # they would run side by side on a shared lease, which twins never do


def loads(scenario: Scenario) -> list[Load]:
    """Highest first. It is arithmetic, so it holds however far the simulation got."""
    span = max(scenario.end - scenario.now, SHORTEST_SPAN)
    by_lease = defaultdict[str, list[_Demand]](list)
    for demand in _demands(scenario, scenario.now + span):
        for lease in demand.call.leases:
            by_lease[lease].append(demand)
    found = [_load(scenario, lease, demands, span) for lease, demands in by_lease.items()]
    return sorted(found, key=lambda load: (-load.total, load.lease))


def _demands(scenario: Scenario, end: float) -> Iterator[_Demand]:
    counts: dict[object, int] = {}
    for series in scenario.series:
        # Many schedules share their timing, and a crontab's ticks have to be counted one by one.
        key = series.schedule.timing or id(series), series.first_at, series.tick.options
        if key not in counts:
            counts[key] = _runs(series, end)
        yield _Demand(series.tick, counts[key], False)
    # A tick that is here already is one of its series, which is counted in full.
    scheduled = {series.tick.origin.twin for series in scenario.series}
    unread = dict(scenario.unread)
    for call in scenario.calls:
        if call.stage != Stage.EXPIRED and call.origin.twin not in scheduled:
            yield _Demand(call, 1 + unread.pop(call.job.id, 0), True)


def _load(scenario: Scenario, lease: str, demands: list[_Demand], span: float) -> Load:
    slots, rate = scenario.slots(lease), scenario.rates(lease)
    time, starts = defaultdict[str, float](float), defaultdict[str, float](float)
    busiest_sharer = (0.0, "")
    has_plain = any(lease in demand.call.plain_leases for demand in demands)
    is_sure = scenario.doubts.keys().isdisjoint(["", lease])
    for call, runs, overlapping in demands:
        job, pace = job_label(call), scenario.paces.get(call.job.id)
        if rate and call.stage != Stage.RUNNING:
            starts[job] += runs / (rate.starts * ceil(span / rate.seconds))
        # However long it is, one run takes no more than its slot.
        part = min(scenario.work_left.get(call.id, pace.work if pace else 0) / span, 1)
        if lease in call.plain_leases:
            time[job] += runs * part / slots
        elif has_plain:
            busiest_sharer = max(busiest_sharer, (part * (1 if overlapping else runs), job))
        is_sure = is_sure and bool(pace or not has_plain)
    # Shared holders run together, so they keep the plain ones out for at least this long.
    time[busiest_sharer[1]] += busiest_sharer[0]
    of_rate = sum(starts.values()) > sum(time.values())
    return Load(lease, slots, starts if of_rate else time, is_sure, of_rate)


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
