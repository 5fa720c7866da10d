"""The things the rules decide about. Times are seconds since the epoch, on the database's clock."""

from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import blake2b
from typing import NamedTuple


def digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class Kind(StrEnum):
    CALL = "call"
    TICK = "tick"
    INLINE = "inline"  # a direct call or a hold() block: it has no message to park


class Stage(StrEnum):
    READY = "ready"  # in the queue of each of its leases
    BACKLOG = "backlog"  # behind enough calls of its own task that no decision needs to read it
    GRANTED = "granted"
    LAPSED = "lapsed"  # its wake has not arrived
    ASLEEP = "asleep"  # until `not_before`
    EXPIRED = "expired"  # the place of an expired tick, kept for the next one
    STANDBY = "standby"  # a tick behind its running twin
    RUNNING = "running"
    DROPPED = "dropped"  # will never run; kept until its Celery state says so


#: Stages in which a call is listed under its leases.
CLAIMING = frozenset({Stage.READY, Stage.GRANTED, Stage.LAPSED, Stage.RUNNING})
WAITING = frozenset(Stage) - {Stage.STANDBY, Stage.RUNNING, Stage.DROPPED}


class Reason(StrEnum):
    LEASE_HELD = "lease-held"
    QUEUED_BEHIND = "queued-behind"
    PAUSED = "paused"
    OUTSIDE_WINDOW = "outside-window"
    YIELDED = "yielded"
    NO_WORKER = "no-worker"
    STORE_UNAVAILABLE = "store-unavailable"
    UNDECODABLE = "undecodable"
    UNKNOWN_TASK = "unknown-task"


class Result(StrEnum):
    """How a run ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    RETRIED = "retried"
    REQUEUED = "requeued"
    IGNORED = "ignored"
    YIELDED = "yielded"
    DEFERRED = "deferred"


#: The error of a run that an operator has ended.
RELEASED = "released by force"


class StreakEnd(StrEnum):
    SUCCEEDED = "succeeded"
    REVOKED = "revoked"
    DISABLED = "disabled"
    FORGOTTEN = "forgotten"


class Scope(StrEnum):
    TASK = "task"
    LEASE = "lease"
    ALL = "all"


class Block(NamedTuple):
    """Why a call cannot start now."""

    reason: str
    blocked_by: str = ""
    until: float | None = None


@dataclass(slots=True)
class Call:
    """One attempt at a task, from its arrival until it ends."""

    id: str  # "<job>:<retries>", so the retries of one job can share a cursor
    task: str
    lease_set: tuple[str, ...]
    max_wait: float
    max_hold: float
    lease_ttl: float
    start_window: str = ""
    outer_leases: tuple[str, ...] = ()  # held by the run that this call is nested in
    kind: str = Kind.CALL

    task_id: str = ""
    app: str = ""
    queue: str = ""
    schedule: str = ""
    twin: str = ""
    has_message: bool = False
    unobserved: bool = False  # it keeps no Celery state, and no canvas follows it
    expires_at: float | None = None

    stage: str = Stage.READY
    lane: str | None = None
    turn: int = 0  # breaks ties in the queue; once running, the fence
    joined_at: float = 0
    not_before: float | None = None
    due_at: float | None = None  # when a sweeper must next look at it
    reason: str = ""
    deferred_since: float | None = None
    waiting_since: float | None = None  # since it last had a turn
    yielded: bool = False

    grant_seconds: float = 0
    wakes: int = 0
    wake_at: float | None = None
    quiet_until: float | None = None  # no wake before its DEFERRED state has been written

    token: str = ""
    host: str = ""
    pid: int = 0
    worker: str = ""
    started_at: float | None = None
    checkpoint_at: float | None = None
    held_until: float | None = None
    rerun: bool = False  # it was delivered again while running
    has_standby: bool = False

    @property
    def leases(self) -> tuple[str, ...]:
        """The leases it has to take."""
        if not self.outer_leases:
            return self.lease_set
        return tuple(name for name in self.lease_set if name not in self.outer_leases)

    @property
    def job(self) -> str:
        return self.id.partition(":")[0]

    @property
    def twin_keys(self) -> tuple[str, ...]:
        """`twin`, and for a named schedule also its half that ignores arguments and queue."""
        return (self.twin, self.twin[: len(self.twin) // 2]) if self.schedule else (self.twin,)

    @property
    def deadline(self) -> float:
        return self.joined_at + self.max_wait

    @property
    def in_streak(self) -> bool:
        return self.stage in WAITING and self.deferred_since is not None

    def hold_expired(self, now: float) -> bool:
        return self.stage == Stage.RUNNING and reached(self.held_until, now)


@dataclass(slots=True, kw_only=True)
class Streak:
    task: str
    opened_at: float
    since: float  # moves on from `opened_at` when a success leaves other calls waiting
    latest: float
    count: int = 0
    reason: str = ""
    blocked_by: str = ""
    lease_set: tuple[str, ...] = ()
    max_wait: float = 0
    waiting: int = 0
    longest_wait: float = 0
    costs: dict[str, float] = field(default_factory=dict)
    charged_from: float | None = None  # start of the time not yet in `costs`

    def costs_at(self, now: float) -> dict[str, float]:
        """Seconds lost per blocker, or per reason where no task was to blame."""
        if self.charged_from is None:
            return self.costs
        cause = self.blocked_by or self.reason
        return {**self.costs, cause: self.costs.get(cause, 0) + now - self.charged_from}


@dataclass(frozen=True, slots=True, kw_only=True)
class JobState:
    """What stays known of a task on one lease set while none of its calls is around."""

    task: str
    lease_set: tuple[str, ...]
    succeeded_at: float | None = None
    failed_at: float | None = None
    failure: str = ""
    refused_since: float | None = None  # work was turned away and has had no turn since


class Pause(NamedTuple):
    scope: str
    name: str
    starts_at: float
    ends_at: float
    reason: str = ""
    actor: str = ""

    def covers(self, task: str, leases: tuple[str, ...]) -> bool:
        if self.scope == Scope.TASK:
            return self.name == task
        return self.scope == Scope.ALL or self.name in leases


class Run(NamedTuple):
    call: Call  # as it was while running
    result: str
    ended_at: float
    error: str


class PastRun(NamedTuple):
    fence: int
    result: str
    token: str


class EndedStreak(NamedTuple):
    streak: Streak
    how: str


def reached(moment: float | None, now: float) -> bool:
    return moment is not None and moment <= now
