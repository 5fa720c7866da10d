"""One decision: what it may read, its working copies, and the changes and effects it returns."""

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from .calls import Call
from .jobs import JobKind
from .queue import Slots
from .rates import Rates, StartLog
from .records import DroppedTick, EndedStreak, JobState, PastRun, Pause, Run, Streak
from .stages import InBacklog, Lapsed, Stage, StageData


class Source(Protocol):
    """The stored state as it was when the decision began."""

    def now(self) -> float: ...
    def counter(self) -> int: ...  # the highest fence or sequence number given out
    def pauses(self) -> Sequence[Pause]: ...
    def calls(self, ids: Collection[str]) -> Iterable[Call]: ...
    def claims(self, leases: Collection[str]) -> Iterable[Call]: ...  # few of the shared holders
    def shared_holders(self, lease: str, limit: int) -> Sequence[Call]: ...
    def start_log(self, lease: str) -> StartLog: ...
    def twins(self, keys: Sequence[str]) -> Iterable[Call]: ...
    def backlog(self, key: str, limit: int) -> Sequence[Call]: ...  # lowest position first
    def backlogged_heads(self, job_backlog: str) -> Iterable[Call]: ...
    def expect_backlogs(self, call: Call) -> None: ...  # they are about to be read
    def waking(self, task: str, app: str, queue: str, limit: int) -> Iterable[str]: ...  # ids
    def longest_deferred(self, task: str, limit: int) -> Iterable[tuple[str, float]]: ...
    def streaks(self, tasks: Collection[str]) -> Iterable[Streak]: ...
    def refusals(self, task: str, limit: int) -> Iterable[JobState]: ...
    def job_state(self, job_id: str) -> JobState | None: ...
    def results(self, call_id: str) -> Sequence[PastRun]: ...  # oldest first
    def twin_succeeded(self, task: str, twin: str, arrived_after: float) -> bool: ...


class CallChange(NamedTuple):
    before: Call | None  # None for a new call
    after: Call | None  # None for a deleted one


class Clearing(NamedTuple):
    """Deletes the stored states of a task's jobs of these kinds, or just one of them."""

    task: str
    kinds: tuple[JobKind, ...]
    job_id: str = ""

    def covers(self, state: JobState) -> bool:
        job = state.job
        return state.task == self.task and job.kind in self.kinds and self.job_id in ("", job.id)


@dataclass(slots=True)
class Changes:
    """What has to be stored, all or nothing. A value of None deletes its row."""

    counter: int
    calls: list[CallChange] = field(default_factory=list)
    streaks: dict[str, Streak | None] = field(default_factory=dict)
    cleared: list[Clearing] = field(default_factory=list)  # before `job_states` are written
    job_states: dict[str, JobState | None] = field(default_factory=dict)  # by job id
    failures: list[JobState] = field(default_factory=list)  # for alerts, whatever follows
    dropped_ticks: list[DroppedTick] = field(default_factory=list)
    start_logs: dict[str, StartLog] = field(default_factory=dict)  # by lease
    runs: list[Run] = field(default_factory=list)
    ended_streaks: list[EndedStreak] = field(default_factory=list)


@dataclass(slots=True)
class Effects:
    """What has to happen once the changes are stored."""

    now: float
    #: Each deferred call, with its streak just after that deferral.
    deferrals: list[tuple[Call, Streak]] = field(default_factory=list)
    #: Calls to wake, and dropped calls that Celery has to be told of.
    outbox: list[Call] = field(default_factory=list)


class Calls:
    """Working copies of the calls that a decision has read or made. Rules change them in place."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._stored: dict[str, Call] = {}
        self._working: dict[str, Call] = {}
        #: For each lease that is loaded, how many ready calls were stored under it.
        self.listed_ready: dict[str, int] = {}
        self._whole_backlogs: set[str] = set()
        self._all_sharers_read: set[str] = set()
        #: By task, how many of the calls read were waiting when the decision began.
        self.read_waiting: dict[str, int] = {}
        #: The calls read whose starts were presumed then, as they were stored.
        self.read_presumed: list[Call] = []
        self._touched: dict[object, Call] = {}
        self._reordered: set[str] = set()
        #: Ids of calls that a sweeper should carry on from at once.
        self.unfinished: set[str] = set()

    def __contains__(self, call: Call) -> bool:
        return call.id in self._working

    def all(self) -> list[Call]:
        return list(self._working.values())

    def get(self, call_id: str) -> Call | None:
        if call_id not in self._working and call_id not in self._stored:
            self.adopt(self._source.calls([call_id]))
        return self._working.get(call_id)

    def among(self, call_ids: Collection[str]) -> list[Call]:
        return self.adopt(self._source.calls(call_ids))

    def adopt(self, stored: Iterable[Call]) -> list[Call]:
        """The working copies of these stored calls, less those that have been removed."""
        found = []
        for call in stored:
            if call.id not in self._stored:
                self._stored[call.id], self._working[call.id] = call, call.copy()
                if call.counts_as_waiting:
                    self.read_waiting[call.task] = self.read_waiting.get(call.task, 0) + 1
                elif call.presumed:
                    self.read_presumed.append(call)
            if call.id in self._working:
                found.append(self._working[call.id])
        return found

    def load(self, leases: Iterable[str]) -> None:
        """Read everyone who competes for these leases, or holds a slot of one."""
        if missing := set(leases) - self.listed_ready.keys():
            self.adopt(found := list(self._source.claims(missing)))
            ready = [x for call in found if call.stage == Stage.READY for x in call.leases]
            self.listed_ready |= {lease: ready.count(lease) for lease in sorted(missing)}

    def load_shared_holder(self, lease: str, now: float) -> bool:
        """Read one that has not expired, or else all of them. True if that found any more."""
        known, limit = len(self._stored), 2
        while lease not in self._all_sharers_read and not any(
            call.holds_shared(lease) and not call.hold_expired(now) for call in self.all()
        ):
            if len(found := self._source.shared_holders(lease, limit)) < limit:
                self._all_sharers_read.add(lease)
            self.adopt(found)
            limit *= 4
        return len(self._stored) > known

    def load_backlog(self, key: str, count: int) -> None:
        """Read at least the first so many calls that are in this backlog now."""
        if key not in self._whole_backlogs:
            # The source still lists the calls that this decision has taken out.
            states = ((old.state, self._working.get(old.id)) for old in self._stored.values())
            gone = sum(
                isinstance(was, InBacklog) and was.backlog == key and not (now and now.state is was)
                for was, now in states
            )
            if len(found := self._source.backlog(key, count + gone)) < count + gone:
                self._whole_backlogs.add(key)
            self.adopt(found)

    def are_loaded(self, leases: Iterable[str]) -> bool:
        return all(lease in self.listed_ready for lease in leases)

    def claiming(self, lease: str) -> list[Call]:
        self.load([lease])
        return [c for c in self._working.values() if lease in c.claimed]

    def twins(self, call: Call) -> list[Call]:
        """The call's twins, and the places kept for its schedule by expired ticks."""
        keys = call.twin_keys
        self.adopt(self._source.twins(keys))
        return [c for c in self._working.values() if c.origin.twin in keys and c.id != call.id]

    def as_stored(self, call_id: str) -> Call | None:
        return self._stored.get(call_id)

    def versions(self) -> list[CallChange]:
        """Every call that was read or made, changed or not."""
        stored, working = self._stored, self._working
        return [CallChange(stored.get(key), working.get(key)) for key in stored | working]

    def move(self, call: Call, state: StageData) -> None:
        """Put a call, new or known, in a stage."""
        call.enter(state)
        # A lapsed call goes on resending the wake of its grant.
        if call.wake.wake_at is not None and not isinstance(state, Lapsed):
            call.wake = call.wake._replace(wake_at=None, wakes=0)
        self._working[call.id] = call
        self.touch(call)

    def remove(self, call: Call) -> None:
        self._working.pop(call.id, None)
        self.touch(call)

    def touch(self, call: Call) -> None:
        """Have the queues of the call's leases settled before the decision ends."""
        self._touched[call.id, call.job.id, call.lease_set, call.shared] = call

    def reorder(self, call: Call, joined_at: float) -> None:
        """Move a call within its queues. That makes no room in a backlog, so none is read."""
        if joined_at != call.place.joined_at:
            call.amend(joined_at=joined_at)
            self._reordered.update(call.leases)

    def take_touched(self) -> tuple[list[Call], set[str]]:
        """The touched calls, and the leases whose queues have to be settled."""
        touched, self._touched = list(self._touched.values()), {}
        leases, self._reordered = self._reordered, set()
        return touched, leases.union(*(call.leases for call in touched))


class Streaks:
    """Working copies of the streaks that a decision has read or made, by task."""

    def __init__(self, source: Source, calls: Calls) -> None:
        self._source, self._calls = source, calls
        self._stored: dict[str, Streak] = {}
        self._working: dict[str, Streak | None] = {}

    def load(self, tasks: Iterable[str]) -> None:
        if missing := {task for task in tasks if task not in self._working}:
            # The streaks of everyone who waits here will be wanted too, so one query reads all.
            missing |= {c.task for c in self._calls.all() if c.in_streak} - self._working.keys()
            self._working.update(dict.fromkeys(missing))
            for streak in self._source.streaks(missing):
                self._stored[streak.task], self._working[streak.task] = streak, copy(streak)

    def get(self, task: str) -> Streak | None:
        if task not in self._working:
            self.load([task])
        return self._working[task]

    def put(self, task: str, streak: Streak | None) -> None:
        self.load([task])
        self._working[task] = streak

    def unread_count(self, task: str) -> int:
        """How many deferred calls of the task wait beyond those that this decision has read."""
        self.get(task)
        stored = self._stored.get(task)
        return (stored.waiting if stored else 0) - self._calls.read_waiting.get(task, 0)

    def waiting_count(self, task: str) -> int:
        """How many deferred calls of the task wait, with this decision's changes."""
        here = sum(call.task == task and call.counts_as_waiting for call in self._calls.all())
        return self.unread_count(task) + here

    def changed(self) -> dict[str, Streak | None]:
        return {task: new for task, new in self._working.items() if new != self._stored.get(task)}


class Decision:
    """What the rules work on. `settling.decide` makes one and returns its outcome."""

    def __init__(
        self, source: Source, slots: Slots, can_send: Callable[[str], bool], rates: Rates
    ) -> None:
        self.source, self.now = source, source.now()
        self.slots, self.rates = slots, rates
        #: Whether this process can reach the broker of the Celery app of that name.
        self.can_send = can_send
        #: The id of the call that is in a worker's hands now, and so needs no wake.
        self.arriving = ""
        #: By lease: how many of its distant calls have been read, and up to which deadline.
        self.horizons: dict[str, tuple[int, float]] = {}
        self.calls = Calls(source)
        self.streaks = Streaks(source, self.calls)
        self.changes = Changes(source.counter())
        self.effects = Effects(self.now)

    @cached_property
    def pauses(self) -> Sequence[Pause]:
        return self.source.pauses()

    def next_number(self) -> int:
        """A fence or a sequence number, higher than any before it."""
        self.changes.counter += 1
        return self.changes.counter

    def start_log(self, lease: str) -> StartLog:
        return self.changes.start_logs.get(lease) or self.source.start_log(lease)

    def find_job_state(self, job_id: str) -> JobState | None:
        """With this decision's changes."""
        changed = self.changes.job_states
        return changed[job_id] if job_id in changed else self.source.job_state(job_id)

    def job_state(self, call: Call) -> JobState:
        known = self.find_job_state(call.job.id)
        return known or JobState(job=call.job, task=call.task, lease_set=call.lease_set)

    def clear_job_states(self, task: str) -> None:
        changes = self.changes
        changes.cleared.append(Clearing(task, tuple(JobKind)))
        changes.job_states = {
            k: v for k, v in changes.job_states.items() if not v or v.task != task
        }
        changes.failures = [failure for failure in changes.failures if failure.task != task]
