"""What the rules decide about besides calls. Times are seconds since the epoch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .calls import Call
from .jobs import Job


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
    RESTORED = "restored"
    RATE_LIMITED = "rate-limited"
    EXPIRED = "expired"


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
    REVOKED = "revoked"  # an operator cancelled it


#: The error of a run that an operator has ended.
RELEASED = "released by force"
#: Why a call was dropped, or a hold lost, when its time ran out.
EXPIRED = "expired"
#: The error of a run that left because of `stay_in_window`.
WINDOW_CLOSED = "window closed"
#: Begins the error of a run that called `hold.fail`, or stored FAILURE itself.
REPORTED = "reported: "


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


class Baseline(NamedTuple):
    """The share that a newly waiting job starts with. See `shares`."""

    share: float = 0
    #: Held by newcomers since another job's last turn. Later ones start that much further back,
    #: so that a stream of them cannot keep the other jobs waiting for ever.
    creep: float = 0


class Shares(NamedTuple):
    """How a task's waiting jobs have shared its turns."""

    baselines: Mapping[str, Baseline] = {}  # by lease that its jobs compete for; "" for any other
    debts: Mapping[str, float] = {}  # by job: the share of its next call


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
    shares: Shares = Shares()  # noqa: RUF009

    def costs_at(self, now: float) -> dict[str, float]:
        """Seconds lost per blocker, or per reason where no task was to blame."""
        if self.charged_from is None:
            return self.costs
        cause = self.blocked_by or self.reason
        return {**self.costs, cause: self.costs.get(cause, 0) + now - self.charged_from}


@dataclass(frozen=True, slots=True, kw_only=True)
class JobState:
    """What stays known of a job between its calls. A healthy unscheduled job has none."""

    job: Job
    task: str
    lease_set: tuple[str, ...]  # of its latest call
    seen_at: float = 0  # when a call of it last arrived from a schedule, or ended
    succeeded_at: float | None = None
    failed_at: float | None = None  # it failed for good, and has not succeeded since
    failure: str = ""  # an exception's class, "lost", or the reason given to `hold.fail`
    retrying_since: float | None = None  # its attempts have failed and retried since then
    refused_since: float | None = None  # work was turned away and has had no turn since


class DroppedTick(NamedTuple):
    task: str
    dropped_at: float
    replaced: bool  # by the next tick


class Pause(NamedTuple):
    scope: str
    name: str
    starts_at: float
    ends_at: float
    reason: str = ""
    actor: str = ""
    token: str = ""  # set if it lasts for the run of one program

    def is_of(self, scope: str, name: str) -> bool:
        return (self.scope, self.name) == (scope, name)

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
    """What history says of an earlier run of a call, to recognise a redelivery."""

    fence: int
    result: str
    token: str


class EndedStreak(NamedTuple):
    streak: Streak
    how: str
    ended_at: float


def reached(moment: float | None, now: float) -> bool:
    return moment is not None and moment <= now
