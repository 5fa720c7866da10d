"""The short forecast behind `why` and the admin's pages: expected starts, and a lease's future."""

from collections.abc import Callable, Collection, Iterator
from heapq import nsmallest
from math import inf
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.stages import Stage
from maintenance.status.current import Status, TaskStatus
from maintenance.status.timeline import Future, Held, Waited
from maintenance.times import local
from maintenance.wording import duration, printable

from .outlook import counted
from .reading import PAGE, read_scenario
from .scenario import job_label
from .simulation import Played, play, waiter_key

_DAY = 86400.0
#: Each tenant's lease is played apart, and thousands would leave none of them any effort.
_MOST_WAITS = 50


class Expected(NamedTuple):
    """When a waiting call should start."""

    at: float | None  # None if not even a bound is known
    is_bound: bool  # it may be later
    note: str  # why that is all that can be said


class Ahead:
    """What is expected of the calls that take any of `leases`, and that `concerns` picks.

    It looks `seconds` ahead, and up to a day for the starts of those that wait now.
    """

    def __init__(
        self,
        status: Status,
        leases: Collection[str],
        concerns: Callable[[Call], bool],
        seconds: float = 0,
    ) -> None:
        self._now, self._parts = status.now or 0, list[Played]()
        if leases:
            scenario, _ = read_scenario(status, max(seconds, _DAY), PAGE, leases)
            parts = (part for part in scenario.parts() if any(map(concerns, part.every_call())))
            self._parts = play(parts, PAGE.effort, enough=self._now + seconds)
        self._waiting = {
            call.id: (call, part)
            for part in self._parts
            for call in part.scenario.calls
            if call.in_streak
        }

    @classmethod
    def of_task(cls, status: Status, task: TaskStatus, shown: Collection[str] = ()) -> "Ahead":
        """For the jobs whose ids are `shown`, its worst job, and those that have waited longest."""
        named = dict.fromkeys([*shown, task.job_of(task.findings[0]).id])
        first = {job: position for position, job in enumerate(named)}
        waits = nsmallest(
            _MOST_WAITS,
            (wait for wait in task.facts.waits if wait.calls),
            key=lambda wait: (first.get(wait.job.id, inf) if wait.job else inf, wait.since),
        )
        jobs = {wait.job.id for wait in waits if wait.job}
        leases = {lease for wait in waits for lease in wait.lease_set}
        return cls(status, leases, lambda call: call.job.id in jobs)

    @classmethod
    def of_lease(cls, status: Status, lease: str, seconds: float) -> "Ahead":
        return cls(status, [lease], lambda call: lease in call.leases, seconds)

    def start_of(self, waiting: Call) -> Expected | None:
        """None for a call that is too far back to have been read, or does not wait for its turn."""
        if waiting.id not in self._waiting:
            return None
        call, part = self._waiting[waiting.id]
        if call.stage == Stage.RESTORED:
            return Expected(None, True, "it waits for an operator")
        if start := part.starts.get(waiter_key(call)):
            at = start.at if start.at > self._now or not start.doubt else None
            return Expected(at, bool(start.doubt), start.doubt.cause if start.doubt else "")
        if call.id in part.expired:
            return Expected(None, True, "it is expected to expire first")
        reached = part.until if part.until > self._now else None
        return Expected(reached, True, "the forecast goes no further")

    def sentences(self, task: TaskStatus) -> list[str]:
        """About the next call of the job that gives the task its state, or else of any job."""
        job = task.job_of(task.findings[0]).id
        jobs = {wait.job.id for wait in task.facts.waits if wait.job}
        starts = [
            (call.job.id != job, expected.at or inf, call.place, call, expected)
            for call, _ in self._waiting.values()
            if call.job.id in jobs and call.stage not in (Stage.EXPIRED, Stage.RESTORED)
            if (expected := self.start_of(call))
        ]
        if not starts:
            return []
        other_job, *_, call, (at, is_bound, note) = min(starts, key=lambda start: start[:3])
        whose = f"The next call of {job_label(call)}" if other_job else "Its next call"
        if at is None:
            return [printable(f"{whose} has no expected start: {note}.")]
        when = f"in {duration(at - self._now)}, at {local(at)}" if at > self._now else "now"
        text = f"{when}, or later: {note}" if is_bound else when
        return [printable(f"{whose} is expected to start {text}.")]

    def future(self, lease: str, seconds: float) -> Future:
        end = self._now + seconds
        until = min([end, *(part.until for part in self._parts)])
        doubts = (part.doubt for part in self._parts if part.doubt and part.doubt.since < until)
        doubt = min(doubts, default=None)
        return Future(end, until, doubt.cause if doubt else "", list(self._bars(lease, until)))

    def _bars(self, lease: str, until: float) -> Iterator[tuple[str, Held | Waited]]:
        for part in self._parts:
            for turn in part.turns:
                call, since, start, end, started = turn
                if lease not in call.leases:
                    continue
                if since is not None and max(since, self._now) < min(start, until):
                    seconds = counted(turn, part.scenario)
                    yield (
                        call.task,
                        Waited(since, start, seconds, call.options.max_wait, not started),
                    )
                if start < min(end, until):
                    yield call.task, Held(start, min(end, until), min(end, until) - start)
