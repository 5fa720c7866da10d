"""A task's state, from what is known about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import NamedTuple

from .calls import Call
from .jobs import Job
from .options import Options
from .records import JobState, Pause, Result, Streak
from .schedules import Schedule
from .spec import Spec
from .window import Window, window_from


class State(StrEnum):
    """Worst first."""

    UNKNOWN = "unknown"
    STARVED = "starved"
    OVERDUE = "overdue"
    FAILING = "failing"
    STALLED = "stalled"
    OVERRUNNING = "overrunning"
    PAUSED = "paused"
    RUNNING = "running"
    WAITING = "waiting"
    OK = "ok"
    NEW = "new"


RANK = {state: rank for rank, state in enumerate(State)}
CRITICAL = frozenset({State.STARVED, State.OVERDUE, State.FAILING, State.STALLED})
WARNINGS = frozenset({State.OVERRUNNING, State.PAUSED})
_GOOD = (State.RUNNING, State.WAITING, State.OK, State.NEW)
_SEVERITY = {
    state: severity
    for severity, states in enumerate((_GOOD, WARNINGS, CRITICAL, [State.UNKNOWN]))
    for state in states
}


class WaitingWork(NamedTuple):
    """The work of one job that waits for one lease set."""

    lease_set: tuple[str, ...]
    since: float
    options: Options
    calls: int  # 0 if the work gave up or expired, and nothing has run since
    job: Job | None = None
    expired_ticks: int = 0  # they keep their places, but cannot run
    queue: str = ""  # of one of its calls: one whose wake was not taken, if there is one
    reason: str = ""  # why a call of it is asleep, or that its wake was not taken
    asleep_until: float | None = None  # the earliest among its calls


@dataclass(slots=True)
class Facts:
    """Everything that one task's state is worked out from."""

    spec: Spec
    first_seen_at: float | None = None
    last_success_at: float | None = None
    streak: Streak | None = None
    waits: list[WaitingWork] = field(default_factory=list)
    holds: list[Call] = field(default_factory=list)
    part_done: list[Call] = field(default_factory=list)  # parked calls that have begun their work
    job_states: list[JobState] = field(default_factory=list)
    schedules: list[Schedule] = field(default_factory=list)
    #: By name: `beat_schedule` entries that no beat has turned into a `PeriodicTask`.
    unscheduled_since: dict[str, float] = field(default_factory=dict)
    #: Stands in for `first_seen_at` until the task is registered.
    deployed_at: float | None = None
    on_estimate: bool = False  # its lateness counts from a start that is not stored yet
    unguarded: bool = False  # its guard has been taken off, so its runs are no longer seen
    unknown_task: bool = False  # a schedule sends it, but no worker is known to have it
    #: Ids of the jobs whose schedules are all disabled or deleted.
    switched_off: set[str] = field(default_factory=set)
    error: str = ""
    restored: int = 0  # calls that came back with a backup, and wait for an operator
    #: By schedule: the headers that alone keep its waiting ticks from replacing each other.
    splitting_headers: dict[str, list[str]] = field(default_factory=dict)


class Finding(NamedTuple):
    state: State
    seconds: float | None = None  # for how long this has been going on
    limit: float | None = None  # what `seconds` is measured against
    lease_set: tuple[str, ...] = ()
    #: The schedule that is overdue, the failure's class or "lost", or why the state is unknown.
    detail: str = ""
    job: Job | None = None  # None if it concerns the task as a whole
    retrying: bool = False  # it fails, but has not failed for good
    expired: bool = False  # all that waits is the place of a tick that has expired

    @property
    def severity(self) -> int:
        """As monitoring systems read an exit code: 0 fine, 1 warning, 2 critical, 3 unknown."""
        if self.state == State.PAUSED:
            return int((self.seconds or 0) > (self.limit or inf))
        return _SEVERITY[self.state]


def findings(facts: Facts, pauses: Sequence[Pause], now: float) -> list[Finding]:
    """Everything that holds for the task, worst first. The first is its state."""
    found = [
        *_waiting(facts, pauses, now),
        *_lateness(facts, now),
        *_runs(facts, now),
        Finding(State.OK, now - facts.last_success_at)
        if facts.last_success_at
        else Finding(State.NEW),
    ]
    errors = [facts.error, *(schedule.error for schedule in facts.schedules if schedule.enabled)]
    found += [Finding(State.UNKNOWN, detail=error) for error in errors if error]
    return sorted(found, key=lambda f: (RANK[f.state], -f.severity, -(f.seconds or 0)))


def failure_of(job: JobState, now: float) -> Finding:
    age = now - (job.failed_at or now)
    return Finding(State.FAILING, age, None, job.lease_set, job.failure, job.job)


def waits_of(facts: Facts) -> list[WaitingWork]:
    """The calls that wait, and the work that was turned away."""
    spec = facts.spec
    return facts.waits + [
        WaitingWork(job.lease_set, job.refused_since, spec.options, 0, job.job)
        for job in facts.job_states
        if job.refused_since is not None
    ]


def counted_wait(since: float, now: float, window: Window | None, paused: Sequence[Pause]) -> float:
    """The part of a wait that counts towards starvation."""
    gaps = [(pause.starts_at, pause.ends_at) for pause in paused]
    if window is None:
        return _uncovered(since, now, gaps)
    total = 0.0
    for start, end in window.openings(since, now):
        # Once a whole opening is missed, closed time counts too. The minute's grace is for a
        # tick that beat sent as the window opened.
        whole = end <= now and not window.is_open(start - 60)
        if whole and not any(begins < end and ends > start for begins, ends in gaps):
            return total + _uncovered(start, now, gaps)
        total += _uncovered(start, min(end, now), gaps)
    return total


def _uncovered(start: float, end: float, gaps: list[tuple[float, float]]) -> float:
    total = 0.0
    for begins, ends in sorted(gaps):
        if ends > start and begins < end:
            total += max(0, begins - start)
            start = ends
    return total + max(0, end - start)


def _waiting(facts: Facts, pauses: Sequence[Pause], now: float) -> Iterator[Finding]:
    spec = facts.spec
    in_force = [pause for pause in pauses if pause.ends_at > now]
    taking_a_turn = {holder.job for holder in facts.holds if not holder.hold_expired(now)}
    for wait in waits_of(facts):
        if not (wait.calls or wait.expired_ticks) and wait.job in taking_a_turn:
            continue
        paused = [pause for pause in pauses if pause.covers(spec.name, wait.lease_set)]
        counted = counted_wait(wait.since, now, window_from(wait.options.window), paused)
        state = State.PAUSED if any(pause.ends_at > now for pause in paused) else State.WAITING
        limit, expired = wait.options.max_wait, bool(wait.expired_ticks and not wait.calls)
        found = Finding(
            state, now - wait.since, limit, wait.lease_set, "", wait.job, False, expired
        )
        if counted > limit:
            yield found._replace(state=State.STARVED, seconds=counted)
        yield found
    leases = (*spec.leases, *(lease for holder in facts.holds for lease in holder.leases))
    if not spec.watched and any(pause.covers(spec.name, leases) for pause in in_force):
        yield Finding(State.PAUSED)
    if facts.streak and not facts.waits:
        yield Finding(State.WAITING, now - facts.streak.since, spec.options.max_wait)


def _lateness(facts: Facts, now: float) -> Iterator[Finding]:
    if facts.unguarded:
        return
    max_wait = facts.spec.options.max_wait
    for schedule in facts.schedules:
        if schedule.due_at is not None and (late := now - schedule.due_at) > max_wait:
            yield Finding(State.OVERDUE, late, max_wait, (), schedule.name, schedule.job)
    for name, since in facts.unscheduled_since.items():
        if now - since > max_wait:
            yield Finding(State.OVERDUE, now - since, max_wait, (), name)
    if limit := facts.spec.options.stale_after:
        wanted = [state for state in facts.job_states if state.job.id not in facts.switched_off]
        stale = [s for s in wanted if s.succeeded_at and now - s.succeeded_at > limit]
        for state in stale:
            age = now - (state.succeeded_at or now)
            yield Finding(State.OVERDUE, age, limit, state.lease_set, job=state.job)
        latest = facts.last_success_at or facts.first_seen_at or facts.deployed_at
        all_off = facts.switched_off and not (wanted or any(s.enabled for s in facts.schedules))
        if latest is not None and now - latest > limit and not (stale or all_off):
            yield Finding(State.OVERDUE, now - latest, limit)


def _runs(facts: Facts, now: float) -> Iterator[Finding]:
    limit = facts.spec.options.max_wait
    for job in facts.job_states:
        if job.failed_at is not None:
            yield failure_of(job, now)
        elif job.retrying_since is not None and now - job.retrying_since > limit:
            age = now - job.retrying_since
            yield Finding(State.FAILING, age, limit, job.lease_set, job.failure, job.job, True)
    for holder in facts.holds:
        if holder.hold_expired(now):
            age = now - holder.hold.held_until
            yield Finding(State.FAILING, age, None, holder.lease_set, Result.LOST, holder.job)
        else:
            silence = now - (holder.hold.checkpoint_at or holder.hold.started_at)
            if (patience := holder.options.stall_after) and silence > patience:
                yield Finding(State.STALLED, silence, patience, holder.lease_set, job=holder.job)
            age = now - holder.hold.started_at
            state = State.OVERRUNNING if age > holder.options.max_hold else State.RUNNING
            yield Finding(state, age, holder.options.max_hold, holder.lease_set, job=holder.job)
