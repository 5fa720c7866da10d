"""A schedule, what is stored about it, and when its next tick is owed.

Beat's own dates move whenever it sends a tick, with or without a worker. So lateness is counted
from the last tick that reached a worker, or from when the schedule's timing was first seen.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from .digests import digest

#: The `timing` that is stored for a disabled schedule.
DISABLED = ""
#: Beat's clock is not the database's. A tick up to this early may be the one about to be due.
_EARLY_SECONDS = 15 * 60
_PUNCTUAL_SECONDS = 60

#: Gives the first due time later than a moment, or infinity.
Calendar = Callable[[float], float]


@dataclass(slots=True, kw_only=True)
class Schedule:
    """What sends a task's ticks. Unless `error` is set, so is one of `every`, `calendar`, `at`."""

    id: int = 0
    name: str = ""
    task: str = ""
    enabled: bool = True
    description: str = ""
    error: str = ""  # why its timing cannot be read

    every: float | None = None
    calendar: Calendar | None = None
    at: float | None = None
    starts_at: float | None = None
    expires_at: float | None = None
    one_off: bool = False

    sent_at: float | None = None  # when beat last sent it, whether or not that reached a worker
    changed_at: float = 0  # where beat counts from until it has sent it
    due_at: float | None = None  # when its next tick is owed; status fills this in

    @property
    def timing(self) -> str:
        """A digest that changes with the timing or the task, but survives a change of name."""
        return digest(self.id, self.task, self.description, self.one_off, self.starts_at)


class ScheduleState(NamedTuple):
    """What is stored about a schedule, under its name."""

    name: str
    task: str
    arrived_at: float | None  # when its last tick reached a worker
    timing: str | None  # `Schedule.timing`, DISABLED, or None if beat's tables lack it
    watched_since: float | None  # when this timing was first seen


class Changes(NamedTuple):
    """What has to be done to bring the stored states up to date."""

    saved: list[ScheduleState]
    deleted: list[ScheduleState]
    renamed: list[tuple[ScheduleState, str]]  # with the new name
    switched_off: list[ScheduleState]  # disabled or deleted, so their parked ticks are dropped


def current_states(
    schedules: Sequence[Schedule], known: Mapping[str, ScheduleState], edited_at: float, now: float
) -> Iterator[ScheduleState]:
    """Each schedule's state. A timing that differs from the known one counts from `edited_at`."""
    by_timing = {state.timing: state for state in known.values() if state.timing}
    for schedule in schedules:
        timing = schedule.timing if schedule.enabled else DISABLED
        old = known.get(schedule.name)
        if old and (old.timing, old.task) == (timing, schedule.task):
            yield old
        elif renamed := by_timing.get(timing):
            yield renamed._replace(name=schedule.name)
        else:
            arrived_at = old.arrived_at if old else None
            if old and old.timing is not None:
                unsent_since = 0 if schedule.sent_at else schedule.changed_at
                since = max(edited_at, old.watched_since or 0, unsent_since)
            elif arrived_at:
                since = min(arrived_at, schedule.changed_at)
            elif schedule.sent_at:
                # Nothing is stored about this schedule, so beat's record is all there is.
                since = arrived_at = min(now, schedule.sent_at)
            else:
                since = schedule.changed_at
            yield ScheduleState(schedule.name, schedule.task, arrived_at, timing, since)


def compare(
    schedules: Sequence[Schedule],
    expected: Mapping[str, str],
    known: Mapping[str, ScheduleState],
    now: float,
) -> Changes:
    """`expected` has the task of each schedule, by name, that beat has yet to create."""
    changes = Changes([], [], [], [])
    states = current_states(schedules, known, now, now)
    for schedule, state in zip(schedules, states, strict=True):
        old = known.get(schedule.name)
        if state != old:
            changes.saved.append(state)
        # Beat itself disables a one-off as it sends the only tick there will ever be.
        if old and old.timing != DISABLED and not schedule.enabled and not schedule.one_off:
            changes.switched_off.append(state)

    names = {schedule.timing: schedule.name for schedule in schedules}
    present = {schedule.name for schedule in schedules}
    for old in known.values():
        if old.name not in present and old.timing is not None:
            changes.deleted.append(old)
            if old.timing in names:
                changes.renamed.append((old, names[old.timing]))
            else:
                changes.switched_off.append(old)
    for name, task in expected.items():
        if name not in known or known[name].timing is not None:
            changes.saved.append(ScheduleState(name, task, None, None, now))
    return changes


def next_due(
    schedule: Schedule, watched_since: float, arrived_at: float | None, now: float
) -> float | None:
    """None if no tick is owed. Nothing is owed from before the timing was first seen."""
    if schedule.one_off or schedule.at is not None:
        due = _following(schedule, watched_since, None)
        if arrived_at is not None and arrived_at > max(watched_since, due - _EARLY_SECONDS):
            return None
    else:
        due = _following(schedule, watched_since, arrived_at)
    # An expired schedule owes nothing, whether or not beat has disabled it yet.
    return due if max(due, now) < (schedule.expires_at or inf) else None


def _following(schedule: Schedule, watched_since: float, arrived_at: float | None) -> float:
    earliest = max(watched_since, schedule.starts_at or -inf)
    last = arrived_at or -inf
    if schedule.calendar:
        due = schedule.calendar(max(earliest, last))
        if last >= watched_since:
            due = _past_early_ticks(schedule.calendar, last, due)
        return due
    if schedule.every is None:
        return max(earliest, schedule.at or -inf)
    if schedule.starts_at is not None:
        return max(earliest, last + schedule.every)  # the first tick comes at the start itself
    return max(earliest, last) + schedule.every


def _past_early_ticks(calendar: Calendar, arrived_at: float, due: float) -> float:
    """Skip `due` if the last tick was that one, sent early by a beat whose clock is fast."""
    moment = due
    if moment > arrived_at + _EARLY_SECONDS or calendar(arrived_at - _PUNCTUAL_SECONDS) < due:
        return due
    while moment <= arrived_at + _EARLY_SECONDS:
        following = calendar(moment)
        if following - moment > _EARLY_SECONDS:
            return following
        moment = following
    return due
