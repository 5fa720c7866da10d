"""A `Source` kept in memory, for forecasts and tests. Its clock moves only when it is set."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from itertools import takewhile
from math import inf
from typing import Any

from .calls import Call, Distant
from .decision import Changes
from .rates import StartLog
from .records import JobState, PastRun, Pause, Result, Streak
from .stages import WAKING, Backlogged, InBacklog

_Index = tuple[str, ...]  # its name, then the values that it is looked up by
_Entry = tuple[Any, ...]  # what orders the index, then the call's id
_TIMERS = ("timers",)


def _entries(call: Call) -> Iterator[tuple[_Index, _Entry]]:
    """Where a call is listed. These stand in for the indexes of its table."""
    state, plain = call.state, (call.id,)
    for lease in call.listed:
        yield ("shared" if call.holds_shared(lease) else "claims", lease), plain
    if call.origin.twin:
        yield ("twins", call.origin.twin), plain
    filed = call.distant or state
    if isinstance(filed, InBacklog | Distant):
        yield ("backlog", filed.backlog), (filed.position, call.place.sequence, call.id)
    if isinstance(filed, Backlogged | Distant):
        yield ("heads", filed.job_backlog), plain
    if state.stage in WAKING and not call.presumed:
        yield ("waking", call.task, call.origin.app, call.origin.queue), plain
    if call.wait and call.in_streak:
        yield ("deferred", call.task), (call.wait.deferred_since, call.id)
    for moment in (call.due_at, call.wake.wake_at):
        if moment is not None:
            yield _TIMERS, (moment, call.id)


class Memory:
    """A stored call is changed through `put`, never in place, or the indexes would miss it."""

    def __init__(self, time: float, counter: int = 0) -> None:
        self.time, self._counter = time, counter
        self.stored: dict[str, Call] = {}
        self.streak_rows: dict[str, Streak] = {}
        self.all_pauses: list[Pause] = []
        self.start_logs: dict[str, StartLog] = {}
        #: Calls handed out so far, which measures what the decisions have cost.
        self.calls_read = 0
        self._job_states: dict[str, JobState] = {}
        self._refused = defaultdict[str, dict[str, JobState]](dict)
        self._results = defaultdict[str, list[PastRun]](list)
        self._successes: dict[tuple[str, str], float] = {}
        self._indexes = defaultdict[_Index, list[_Entry]](list)
        self._listed: dict[str, list[tuple[_Index, _Entry]]] = {}

    def now(self) -> float:
        return self.time

    def counter(self) -> int:
        return self._counter

    def pauses(self) -> Sequence[Pause]:
        return [pause for pause in self.all_pauses if pause.ends_at > self.time]

    def calls(self, ids: Iterable[str]) -> list[Call]:
        """Not copies: a decision changes only the working copies that it makes itself."""
        found = [self.stored[call_id] for call_id in ids if call_id in self.stored]
        self.calls_read += len(found)
        return found

    def claims(self, leases: Collection[str]) -> list[Call]:
        return self.calls(dict.fromkeys(i for x in sorted(leases) for i in self._ids("claims", x)))

    def shared_holders(self, lease: str, limit: int) -> list[Call]:
        return self.calls(self._ids("shared", lease, limit=limit))

    def start_log(self, lease: str) -> StartLog:
        return self.start_logs.get(lease, StartLog())

    def twins(self, keys: Sequence[str]) -> list[Call]:
        return self.calls(call_id for key in keys for call_id in self._ids("twins", key))

    def backlog(self, key: str, limit: int) -> list[Call]:
        return self.calls(self._ids("backlog", key, limit=limit))

    def backlogged_heads(self, job_backlog: str) -> list[Call]:
        return self.calls(self._ids("heads", job_backlog))

    def expect_backlogs(self, call: Call) -> None:
        pass

    def waking(self, task: str, app: str, queue: str, limit: int) -> list[str]:
        return self._ids("waking", task, app, queue, limit=limit)

    def longest_deferred(self, task: str, limit: int) -> list[tuple[str, float]]:
        return [(call_id, since) for since, call_id in self._indexes["deferred", task][:limit]]

    def streaks(self, tasks: Collection[str]) -> list[Streak]:
        return [copy(self.streak_rows[task]) for task in tasks if task in self.streak_rows]

    def refusals(self, task: str, limit: int) -> list[JobState]:
        return sorted(self._refused[task].values(), key=lambda job: job.refused_since or 0)[:limit]

    def job_state(self, job_id: str) -> JobState | None:
        return self._job_states.get(job_id)

    def results(self, call_id: str) -> Sequence[PastRun]:
        return self._results.get(call_id, ())

    def twin_succeeded(self, task: str, twin: str, arrived_after: float) -> bool:
        return self._successes.get((task, twin), -inf) > arrived_after

    def next_timer(self) -> float:
        """When a sweeper next has something to do."""
        timers = self._indexes[_TIMERS]
        return float(timers[0][0]) if timers else inf

    def due(self, limit: int) -> list[str]:
        """The ids of the calls that a sweeper would look at now."""
        reached = takewhile(lambda timer: timer[0] <= self.time, self._indexes[_TIMERS][:limit])
        return list(dict.fromkeys(call_id for _, call_id in reached))

    def commit(self, changes: Changes) -> None:
        self._counter = changes.counter
        self.start_logs |= changes.start_logs
        for before, after in changes.calls:
            if after:
                self.put(after.copy())
            elif before:
                self.remove(before.id)
        for task, streak in changes.streaks.items():
            if streak:
                self.streak_rows[task] = streak
            else:
                self.streak_rows.pop(task, None)
        for job_id, state in changes.job_states.items():
            self._put_job_state(job_id, state)
        for call, result, _, _ in changes.runs:
            self._results[call.id].append(PastRun(call.hold.fence, result, call.token))
            if result == Result.SUCCEEDED:
                self.note_success(call.task, call.origin.twin, call.arrived_at)

    def put(self, call: Call) -> None:
        self.stored[call.id] = call
        self._relist(call.id, list(_entries(call)))

    def remove(self, call_id: str) -> None:
        self._relist(call_id, [])
        del self.stored[call_id], self._listed[call_id]

    def note_success(self, task: str, twin: str, arrived_at: float) -> None:
        self._successes[task, twin] = max(arrived_at, self._successes.get((task, twin), -inf))

    def _put_job_state(self, job_id: str, state: JobState | None) -> None:
        if old := self._job_states.pop(job_id, None):
            self._refused[old.task].pop(job_id, None)
        if state:
            self._job_states[job_id] = state
            if state.refused_since:
                self._refused[state.task][job_id] = state

    def _relist(self, call_id: str, new: list[tuple[_Index, _Entry]]) -> None:
        for index, entry in self._listed.get(call_id, ()):
            entries = self._indexes[index]
            del entries[bisect_left(entries, entry)]
        for index, entry in new:
            insort(self._indexes[index], entry)
        self._listed[call_id] = new

    def _ids(self, *index: str, limit: int | None = None) -> list[str]:
        return [entry[-1] for entry in self._indexes.get(index, ())[:limit]]
