"""A call: one message's attempt at a task, or one `hold()` block, from its arrival to its end."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from .digests import digest
from .jobs import Job
from .options import Options
from .progress import Progress
from .stages import (
    CLAIMING,
    TRANSITIONS,
    Granted,
    New,
    Queued,
    Running,
    Stage,
    StageData,
    Throttled,
)


class Kind(StrEnum):
    CALL = "call"
    TICK = "tick"  # sent by beat
    INLINE = "inline"  # a direct call or a hold() block: it has no message to park


class Origin(NamedTuple):
    """What Celery's message says about the call. All empty for an inline call."""

    task_id: str = ""
    app: str = ""
    queue: str = ""
    schedule: str = ""  # the PeriodicTask that sent a tick
    twin: str = ""  # equal for calls that may replace or merge into each other
    priority: int = 0  # lowest first, whichever way the broker counts


class Nesting(NamedTuple):
    """What an inline call inherits from the code or program around it."""

    outer_leases: tuple[str, ...] = ()  # held already
    own_pauses: tuple[str, ...] = ()  # tokens of the pauses that were made for its sake


class Wait(NamedTuple):
    """Since when a deferred call has waited."""

    deferred_since: float  # its first deferral
    waiting_since: float  # since it last had a turn


class Wake(NamedTuple):
    """When the call's message is next sent to a worker."""

    wake_at: float | None = None
    wakes: int = 0  # sent in this stage
    grant_seconds: float = 0  # how long a wake is expected to take at most
    rate_gap_seconds: float = 0  # between two tokens of the task's `rate_limit`
    quiet_until: float | None = None  # no wake before its DEFERRED state has been stored


class Place(NamedTuple):
    """Where a call stands in the queues of its leases."""

    joined_at: float
    sequence: int


class Distant(NamedTuple):
    """Where a ready call is listed instead, far back in a long queue. See `crowds`."""

    backlog: str
    position: float
    job_backlog: str


_NO_ORIGIN, _NOT_NESTED, _NO_WAKE, _NEW = Origin(), Nesting(), Wake(), New()


@dataclass(slots=True)
class Call:
    id: str  # "<cursor key>:<attempt>"
    task: str
    kind: Kind
    options: Options
    lease_set: tuple[str, ...]
    token: str  # made by the process that parked it, or that holds its leases
    job: Job
    shared: tuple[str, ...] = ()  # those of `lease_set` that it holds shared
    arrived_at: float = 0
    origin: Origin = _NO_ORIGIN
    nesting: Nesting = _NOT_NESTED
    has_message: bool = False  # its message is stored
    expires_at: float | None = None
    yielded: bool = False  # part of its work is done
    failure: str = ""  # what an earlier part of its work reported, before it stepped aside
    wait: Wait | None = None  # None until it is deferred
    share: float | None = None  # orders its task's jobs; None until it is its job's next call
    newcomer: bool = False  # its job was idle when it got its share
    wake: Wake = _NO_WAKE
    due_at: float | None = None  # when a sweeper must next look at it
    state: StageData = _NEW
    distant: Distant | None = None
    progress: Progress | None = None  # written by checkpoints, never by a decision

    def copy(self) -> "Call":
        # Several times faster than copy.copy(), and every call that is read passes through here.
        return Call(*_values_of(self))

    def enter(self, state: StageData) -> None:
        if type(state) is not type(self.state) and type(state) not in TRANSITIONS[type(self.state)]:
            raise AssertionError(f"A call cannot go from {self.stage} to {state.stage}.")
        self.state, self.distant = state, None

    def amend(self, **changes: Any) -> None:
        """Change fields of the present stage."""
        self.state = replace(self.state, **changes)

    @property
    def stage(self) -> Stage:
        return self.state.stage

    @property
    def hold(self) -> Running:
        if not isinstance(self.state, Running):
            raise AttributeError(f"A {self.stage} call has no hold.")
        return self.state

    @property
    def place(self) -> Place:
        if not isinstance(self.state, Queued):
            raise AttributeError(f"A {self.stage} call has no place in the queue.")
        return Place(self.state.joined_at, self.state.sequence)

    @property
    def deadline(self) -> float:
        return self.place.joined_at + self.options.max_wait

    @property
    def leases(self) -> tuple[str, ...]:
        """The leases it has to take."""
        outer = self.nesting.outer_leases
        return tuple(x for x in self.lease_set if x not in outer) if outer else self.lease_set

    @property
    def plain_leases(self) -> tuple[str, ...]:
        """The leases that it takes a slot of."""
        return tuple(x for x in self.leases if x not in self.shared) if self.shared else self.leases

    @property
    def claimed(self) -> tuple[str, ...]:
        """The leases that it holds or competes for."""
        if isinstance(self.state, Throttled):
            return self.state.rated_leases
        return self.leases if self.state.stage in CLAIMING else ()

    @property
    def listed(self) -> tuple[str, ...]:
        """The leases under which it is stored."""
        return () if self.distant else self.claimed

    def holds_shared(self, lease: str) -> bool:
        """Such holders are listed apart, so that however many there are, few have to be read."""
        return lease in self.shared and isinstance(self.state, Running)

    def excludes(self, other: "Call") -> bool:
        """Whether they need one lease, and not both shared."""
        common = set(self.leases).intersection(other.leases)
        return any(x not in self.shared or x not in other.shared for x in common)

    @property
    def public_id(self) -> str:
        """What operators know it by: Celery's id, if it has one."""
        return self.origin.task_id or self.id

    @property
    def cursor_key(self) -> str:
        """Shared by a call and its retries."""
        return self.id.partition(":")[0]

    @property
    def is_retry(self) -> bool:
        return not self.id.endswith(":0")

    @property
    def twin_keys(self) -> tuple[str, ...]:
        """The twin key, and the keys of the places that may be kept for a named schedule's tick.

        The last is the twin key's half that ignores arguments and queue.
        """
        twin, schedule = self.origin.twin, self.origin.schedule
        if not schedule:
            return (twin,)
        return twin, schedule_key(self.task, schedule), twin[: len(twin) // 2]

    @property
    def in_streak(self) -> bool:
        return self.wait is not None and isinstance(self.state, Queued)

    @property
    def presumed(self) -> bool:
        """Whether it has a grant that counts as a start already. See `presuming`."""
        return isinstance(self.state, Granted) and self.state.started_at is not None

    @property
    def turn_at(self) -> float:
        """When it started, or is presumed to have. Otherwise 0."""
        return (self.state.started_at or 0) if isinstance(self.state, Running | Granted) else 0

    @property
    def counts_as_waiting(self) -> bool:
        """Whether it is in its streak's `waiting`."""
        return self.in_streak and not self.presumed

    def hold_expired(self, now: float) -> bool:
        return isinstance(self.state, Running) and self.state.held_until <= now


@lru_cache(maxsize=1024)
def crowd_key(lease: str, task: str = "") -> str:
    """Lists the distant calls of a lease, or just those of one task."""
    return digest("distant", lease, task)


def schedule_key(task: str, schedule: str) -> str:
    """Stands for a schedule's next tick, whatever an edit has made of it."""
    return digest(task, schedule, "next tick")


_values_of = attrgetter(*(field.name for field in fields(Call)))
