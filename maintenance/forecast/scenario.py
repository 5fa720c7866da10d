"""What a forecast starts from. Like the simulation, it knows nothing of Django or Celery."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.queue import Slots
from maintenance.rules.records import Pause, Streak
from maintenance.rules.schedules import Schedule, period_after

_MOST_BLAMED = 3


class Pace(NamedTuple):
    """How a job's recent calls have held their leases."""

    work: float  # seconds for one call, over all its holds
    #: From having cause to step aside until it does. None if it is not known to make checkpoints.
    yields_after: float | None = None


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
        jobs = defaultdict[tuple[str, str], set[str]](set)
        for call in (every := self.every_call()):
            for lease in call.leases:
                jobs[call.task, lease].add(call.job.id)
        # A task's jobs take turns by shares, which last while it waits for any of its leases.
        sharing = {task: list[str]() for (task, _), own in jobs.items() if len(own) > 1}
        for task, lease in jobs:
            sharing.get(task, []).append(lease)
        group = lease_groups([*(call.leases for call in every), *sharing.values()])
        series, calls = defaultdict[str, list[Series]](list), defaultdict[str, list[Call]](list)
        for one in self.series:
            series[group[one.tick.leases[0]]].append(one)
        for call in self.calls:
            calls[group[call.leases[0]]].append(call)
        return [replace(self, series=series[key], calls=calls[key]) for key in [*series | calls]]


def lease_groups(lease_sets: Iterable[Sequence[str]]) -> dict[str, str]:
    """For each lease, one that stands for all those that it is linked to through these sets."""
    members: dict[str, list[str]] = {}
    for leases in lease_sets:
        group = max((members.setdefault(x, [x]) for x in leases), key=len, default=[])
        for lease in leases:
            if (joining := members[lease]) is not group:
                group += joining
                members.update(dict.fromkeys(joining, group))
    return {lease: group[0] for lease, group in members.items()}


def job_label(call: Call) -> str:
    name = call.job.name
    return f"{call.task} [{name}]" if name and name != call.task else call.task


def largest(costs: Mapping[str, float]) -> dict[str, float]:
    """Those who are most to blame, worst first."""
    worst = sorted(costs.items(), key=lambda cost: (-cost[1], cost[0]))[:_MOST_BLAMED]
    return {name: cost for name, cost in worst if cost}
