"""A schedule, what is stored about it, and when its next tick is owed.

Beat's own dates move whenever it sends a tick, with or without a worker. So lateness is counted
from the last tick that reached a worker, or from the last edit that made beat count anew.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from .jobs import Job

#: A schedule that is back this soon after it was disabled or deleted carries on where it was.
RETURN_SECONDS = 3600.0
#: Beat's clock is not the database's. A tick up to this early may be the one about to be due.
_EARLY_SECONDS = 15 * 60
_PUNCTUAL_SECONDS = 60
_USUAL_DELAY_SECONDS = 15

#: Gives the first due time later than a moment, or infinity.
Calendar = Callable[[float], float]


@dataclass(slots=True)
class Schedule:
    """What sends a task's ticks. Unless `error` is set, so is one of `every`, `calendar`, `at`."""

    id: int = 0
    name: str = ""
    task: str = ""
    enabled: bool = True
    sent_at: float | None = None  # when beat last sent it, whether or not that reached a worker
    changed_at: float = 0  # where beat counts from until it has sent it

    timing: str = ""  # the fields down to `error`, as text that they can be read from again
    one_off: bool = False
    every: float | None = None
    calendar: Calendar | None = None
    at: float | None = None
    starts_at: float | None = None
    expires_at: float | None = None
    description: str = ""
    error: str = ""  # why its timing cannot be read

    # Status reads these two only for a schedule that has changed.
    call: str = ""  # a digest of its task, arguments and headers
    route: str = ""  # a digest of its queue, exchange and routing key

    # Status fills these in.
    due_at: float | None = None  # when its next tick is owed
    job: Job | None = None  # only once that time has come

    def is_missed(self, now: float) -> bool:
        """Its tick is later than a working beat's would be, though maybe not yet `overdue`."""
        return self.due_at is not None and now - self.due_at > _USUAL_DELAY_SECONDS


class ScheduleState(NamedTuple):
    """What is stored about a schedule, under its name."""

    name: str
    task: str
    #: None if no row of this name has been seen. Empty if release 0.1 saw it, and kept no text.
    timing: str | None = None
    one_off: bool = False
    row_id: int | None = None  # None once the row is deleted
    call: str = ""
    route: str = ""
    watched_since: float | None = None  # where beat counts from, as of the last edit
    off_at: float | None = None  # when it was disabled or deleted

    job_id: str = ""
    job_kind: str = ""  # empty until a process that has the task's code has named the job
    job_name: str = ""

    arrived_at: float | None = None  # when its last tick reached a worker
    settled_at: float | None = None  # when its job last succeeded, or an operator cleared it
    # Edits set these two. A tick, a success or an operator clears them.
    first_due_at: float | None = None  # when the tick was due before any edit
    due_by: float | None = None  # no edit puts it off beyond this

    @property
    def job(self) -> Job | None:
        return Job(self.job_id, self.job_kind, self.job_name) if self.job_kind else None

    def with_job(self, job: Job) -> "ScheduleState":
        """`job` is worked out from the row. One that a tick has shown to be another stays."""
        if self.job_kind and self.job_id != job.id:
            return self
        return self._replace(job_id=job.id, job_kind=job.kind, job_name=job.name)

    def is_lapsed(self, now: float) -> bool:
        """Whether it has been off for too long to carry on."""
        return self.off_at is not None and now - self.off_at > RETURN_SECONDS


def owed_at(schedule: Schedule, state: ScheduleState, now: float) -> float | None:
    """When the schedule's job is, or was, owed a tick. None if it is owed none."""
    if schedule.error or now >= (schedule.expires_at or inf):
        return None
    due = next_due(schedule, state.watched_since or now, state.arrived_at, now)
    if due is not None and state.settled_at is not None and state.settled_at >= due:
        due = period_after(schedule, state.settled_at)
        due = due if due < (schedule.expires_at or inf) else None
    return due if state.due_by is None else min(state.due_by, due or inf)


def period_after(schedule: Schedule, moment: float) -> float:
    """Infinity for a schedule that does not repeat."""
    if schedule.one_off:
        return inf
    return schedule.calendar(moment) if schedule.calendar else moment + (schedule.every or inf)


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
