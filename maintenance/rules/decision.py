"""The working set of one decision: what it has read, and what it wants changed."""

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import fields
from functools import cached_property
from operator import attrgetter
from typing import Protocol

from .queue import Slots
from .records import CLAIMING, Call, EndedStreak, JobState, PastRun, Pause, Run, Stage, Streak

CALL_FIELDS = tuple(field.name for field in fields(Call))
values_of = attrgetter(*CALL_FIELDS)


def copy_of(call: Call) -> Call:
    # Several times faster than copy.copy(), and every call read or ended passes through here.
    return Call(*values_of(call))


class Source(Protocol):
    """The stored state as it was when the decision began."""

    def now(self) -> float: ...
    def last_turn(self) -> int: ...
    def pauses(self) -> Sequence[Pause]: ...
    def calls(self, ids: Collection[str]) -> Iterable[Call]: ...
    def claims(self, leases: Collection[str]) -> Iterable[Call]: ...
    def twins(self, keys: Sequence[str]) -> Iterable[Call]: ...
    def backlog(self, lane: str, limit: int) -> Sequence[Call]: ...
    def longest_deferred(self, task: str, limit: int) -> Iterable[tuple[str, float]]: ...
    def streaks(self, tasks: Collection[str]) -> Iterable[Streak]: ...
    def refusals(self, task: str, limit: int) -> Iterable[JobState]: ...
    def job_state(self, task: str, lease_set: tuple[str, ...]) -> JobState | None: ...
    def results(self, call_id: str) -> Sequence[PastRun]: ...  # oldest first
    def twin_succeeded(self, task: str, twin: str, started_after: float) -> bool: ...


class Decision:
    def __init__(self, source: Source, slots: Slots, can_send: Callable[[str], bool]) -> None:
        self.source = source
        self.slots = slots
        self.can_send = can_send
        self.now = source.now()
        self.turn = source.last_turn()

        self.calls: dict[str, Call] = {}
        self.stored_calls: dict[str, Call] = {}
        self.loaded_leases: set[str] = set()
        self.streaks: dict[str, Streak | None] = {}
        self.stored_streaks: dict[str, Streak] = {}
        #: Calls whose leases have to be settled again.
        self.touched: dict[str, Call] = {}
        #: Calls that a sweeper should carry on from at once.
        self.unfinished: set[str] = set()

        self.job_states: dict[tuple[str, tuple[str, ...]], JobState | None] = {}
        #: Tasks whose stored job_states are all void.
        self.cleared_tasks: set[str] = set()
        self.runs: list[Run] = []
        self.ended_streaks: list[EndedStreak] = []
        #: Each deferral of this decision: the call, and its streak just afterwards.
        self.deferrals: list[tuple[Call, Streak]] = []
        #: Calls to wake, or to mark as dropped, once the decision has committed.
        self.outbox: list[Call] = []

    @cached_property
    def pauses(self) -> Sequence[Pause]:
        return self.source.pauses()

    def next_turn(self) -> int:
        self.turn += 1
        return self.turn

    def call(self, call_id: str) -> Call | None:
        if call_id not in self.calls and call_id not in self.stored_calls:
            self.adopt(self.source.calls([call_id]))
        return self.calls.get(call_id)

    def adopt(self, stored: Iterable[Call]) -> list[Call]:
        """The decision's own version of these stored calls, less those it has removed."""
        found = []
        for call in stored:
            if call.id not in self.stored_calls:
                self.stored_calls[call.id] = call
                self.calls[call.id] = copy_of(call)
            if call.id in self.calls:
                found.append(self.calls[call.id])
        return found

    def load(self, leases: Iterable[str]) -> None:
        if missing := set(leases) - self.loaded_leases:
            self.adopt(self.source.claims(missing))
            self.loaded_leases |= missing

    def claims(self, lease: str) -> list[Call]:
        self.load([lease])
        return [c for c in self.calls.values() if c.stage in CLAIMING and lease in c.leases]

    def twins(self, call: Call) -> list[Call]:
        """With them, the places that its schedule's expired ticks have left, if it has one."""
        keys = call.twin_keys
        self.adopt(self.source.twins(keys))
        return [c for c in self.calls.values() if c.twin in keys and c.id != call.id]

    def touch(self, call: Call) -> None:
        self.touched[call.id] = call

    def move(self, call: Call, stage: Stage) -> None:
        """Put a call, new or known, in a stage, leaving behind what belonged to the last."""
        self.calls[call.id] = call
        if stage != Stage.LAPSED:
            call.wake_at, call.wakes = None, 0
        call.stage, call.lane, call.held_until, call.not_before = stage, None, None, None
        self.touch(call)

    def remove(self, call: Call) -> None:
        self.calls.pop(call.id, None)
        self.touch(call)

    def load_streaks(self, tasks: Iterable[str]) -> None:
        if missing := set(tasks) - self.streaks.keys():
            # The streaks of everyone who waits here will be wanted before the decision ends.
            missing |= {c.task for c in self.calls.values() if c.in_streak} - self.streaks.keys()
            self.streaks.update(dict.fromkeys(missing))
            for streak in self.source.streaks(missing):
                self.stored_streaks[streak.task] = streak
                self.streaks[streak.task] = copy(streak)

    def streak(self, task: str) -> Streak | None:
        self.load_streaks([task])
        return self.streaks[task]

    def job_state(self, task: str, lease_set: tuple[str, ...]) -> JobState:
        key = (task, lease_set)
        known = self.job_states[key] if key in self.job_states else self.source.job_state(*key)
        return known or JobState(task=task, lease_set=lease_set)

    def clear_job_states(self, task: str) -> None:
        self.cleared_tasks.add(task)
        self.job_states = {key: kept for key, kept in self.job_states.items() if key[0] != task}

    def unread_count(self, task: str) -> int:
        """How many deferred calls of the task wait beyond those that this decision has read."""
        self.load_streaks([task])
        stored = self.stored_streaks.get(task)
        read = sum(call.task == task and call.in_streak for call in self.stored_calls.values())
        return (stored.waiting if stored else 0) - read

    def waiting_count(self, task: str) -> int:
        """How many deferred calls of the task wait, with this decision's changes."""
        here = sum(call.task == task and call.in_streak for call in self.calls.values())
        return self.unread_count(task) + here
