"""What a forecast starts from. Like the simulation, it knows nothing of Django or Celery."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.queue import Slots
from maintenance.rules.rates import Rates, StartLog, no_rates
from maintenance.rules.records import Pause, Streak
from maintenance.rules.schedules import Schedule, period_after

_MOST_BLAMED = 3


class Pace(NamedTuple):
    """How a job's recent calls have held their leases."""

    work: float  # seconds for one call, over all its holds
    #: From having cause to step aside until it does. None if it is not known to make checkpoints.
    yields_after: float | None = None
    overstays: bool = False  # it has run on after its window closed, whatever `stay_in_window` says


class Series(NamedTuple):
    """The ticks that one schedule will send for one job."""

    tick: Call  # what each of them looks like
    schedule: Schedule
    first_at: float
    expires_in: float | None = None
    succeeded_at: float | None = None  # when the last tick that succeeded had arrived

    def moments(self, until: float) -> Iterator[float]:
        moment, until = self.first_at, min(until, self.schedule.expires_at or inf)
        while moment < until:
            yield moment
            moment = period_after(self.schedule, moment)


class Doubt(NamedTuple):
    """From this moment on, waits may be longer than the forecast says."""

    since: float
    cause: str


@dataclass(frozen=True, kw_only=True)
class Scenario:
    now: float
    end: float
    slots: Slots
    rates: Rates = no_rates
    start_logs: Mapping[str, StartLog] = field(default_factory=dict)  # by rated lease
    series: Sequence[Series] = ()
    calls: Sequence[Call] = ()  # those that hold or wait now
    streaks: Mapping[str, Streak] = field(default_factory=dict)  # by task
    pauses: Sequence[Pause] = ()  # past ones too, since they shorten the waits that count
    paces: Mapping[str, Pace] = field(default_factory=dict)  # by job id, for those with history
    work_left: Mapping[str, float] = field(default_factory=dict)  # by call id, if it has begun
    unread: Mapping[str, int] = field(default_factory=dict)  # by job id: parked beyond `calls`
    doubts: Mapping[str, Doubt] = field(default_factory=dict)  # by lease; "" concerns them all

    def every_call(self) -> list[Call]:
        """The present calls, and one tick of each series."""
        return [*self.calls, *(series.tick for series in self.series)]

    def leases(self) -> list[str]:
        return sorted({lease for call in self.every_call() for lease in call.leases})

    def parts(self) -> list["Scenario"]:
        """Split into scenarios that cannot affect each other, so a busy one cuts no other short."""
        every = self.every_call()
        plain = {lease for call in every for lease in call.plain_leases}
        # A lease that everyone shares makes nobody wait, unless it has a rate.
        jobs = defaultdict[str, list[Call]](list)
        for call in every:
            for lease in call.leases:
                if lease in plain or self.rates(lease):
                    jobs[lease].append(call)
        # A task's jobs take turns by shares, which last while it waits for any of its leases.
        tasks = (Counter({c.job.id: c.task for c in own}.values()) for own in jobs.values())
        sharing = {task: list[Call]() for own in tasks for task, count in own.items() if count > 1}
        for call in every:
            sharing.get(call.task, []).append(call)
        linked = ([call.job.id for call in own] for own in (*jobs.values(), *sharing.values()))
        group = groups_of(linked)

        series, calls = defaultdict[str, list[Series]](list), defaultdict[str, list[Call]](list)
        for one in self.series:
            series[group.get(one.tick.job.id, one.tick.job.id)].append(one)
        for call in self.calls:
            calls[group.get(call.job.id, call.job.id)].append(call)
        return [replace(self, series=series[key], calls=calls[key]) for key in [*series | calls]]


def groups_of(links: Iterable[Sequence[str]]) -> dict[str, str]:
    """For each name, one that stands for all those that a chain of these links joins it to."""
    members: dict[str, list[str]] = {}
    for names in links:
        group = max((members.setdefault(x, [x]) for x in names), key=len, default=[])
        for name in names:
            if (joining := members[name]) is not group:
                group += joining
                members.update(dict.fromkeys(joining, group))
    return {name: group[0] for name, group in members.items()}


def job_label(call: Call) -> str:
    name = call.job.name
    return f"{call.task} [{name}]" if name and name != call.task else call.task


def largest(costs: Mapping[str, float]) -> dict[str, float]:
    """Those who are most to blame, worst first."""
    worst = sorted(costs.items(), key=lambda cost: (-cost[1], cost[0]))[:_MOST_BLAMED]
    return {name: cost for name, cost in worst if cost}
