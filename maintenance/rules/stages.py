"""The stages of a call, each with only its own fields, and the moves allowed between them.

Times are seconds since the epoch, on the database's clock. A field's name is also its column's.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar


class Stage(StrEnum):
    NEW = "new"
    READY = "ready"
    THROTTLED = "throttled"
    BACKLOG = "backlog"
    BEHIND = "behind"
    GRANTED = "granted"
    LAPSED = "lapsed"
    ASLEEP = "asleep"
    EXPIRED = "expired"
    RESTORED = "restored"
    STANDBY = "standby"
    SUSPENDED = "suspended"
    RUNNING = "running"
    DROPPED = "dropped"


@dataclass(frozen=True, slots=True)
class StageData:
    """The fields that a call has in one stage."""

    stage: ClassVar[Stage]


@dataclass(frozen=True, slots=True)
class New(StageData):
    """Has just arrived. It is never stored."""

    stage = Stage.NEW


@dataclass(frozen=True, slots=True)
class Queued(StageData):
    """Any stage in which a call has a place in the queue."""

    joined_at: float
    sequence: int  # orders calls with equal deadlines


@dataclass(frozen=True, slots=True)
class Ready(Queued):
    """Competes for each of its leases."""

    stage = Stage.READY


@dataclass(frozen=True, slots=True)
class Throttled(Queued):
    """Waits for a lease's rate, and reserves no slot."""

    stage = Stage.THROTTLED
    rated_leases: tuple[str, ...]  # it waits for the last, and has a start kept on each other
    throttled_until: float  # at the earliest


@dataclass(frozen=True, slots=True)
class InBacklog(Queued):
    """Any stage in which a call reserves nothing, and decisions need not read it."""

    backlog: str
    position: float  # orders the calls in `backlog`


@dataclass(frozen=True, slots=True)
class Behind(InBacklog):
    """Waits for a run or an earlier call of its own job."""

    stage = Stage.BEHIND


@dataclass(frozen=True, slots=True)
class Backlogged(InBacklog):
    """Its job's next call, but other jobs of its task go first."""

    stage = Stage.BACKLOG
    job_backlog: str  # the backlog of the calls behind it


@dataclass(frozen=True, slots=True)
class Granted(Queued):
    """Its leases are kept for it while its wake is on the way."""

    stage = Stage.GRANTED
    granted_until: float
    started_at: float | None = None  # if other calls and the streak presume it to have started


@dataclass(frozen=True, slots=True)
class Lapsed(Queued):
    """Its wake did not arrive in time. It blocks nobody until one does."""

    stage = Stage.LAPSED


@dataclass(frozen=True, slots=True)
class Asleep(Queued):
    """May not start before a set time."""

    stage = Stage.ASLEEP
    asleep_until: float
    reason: str


@dataclass(frozen=True, slots=True)
class Expired(Queued):
    """Keeps the place of an expired tick for the schedule's next one."""

    stage = Stage.EXPIRED


@dataclass(frozen=True, slots=True)
class Restored(Queued):
    """Came back with a backup, so it may have run since. An operator has to decide."""

    stage = Stage.RESTORED


@dataclass(frozen=True, slots=True)
class Standby(StageData):
    """A tick that runs only if its running twin does not succeed."""

    stage = Stage.STANDBY


@dataclass(frozen=True, slots=True)
class Suspended(StageData):
    """A tick whose schedule is off. It has its place again if the schedule is back in time."""

    stage = Stage.SUSPENDED
    joined_at: float
    sequence: int
    suspended_until: float


@dataclass(frozen=True, slots=True)
class Running(StageData):
    """Holds its leases."""

    stage = Stage.RUNNING
    fence: int
    host: str
    pid: int
    worker: str  # the id of the worker whose pool this process is in, if any
    started_at: float
    held_until: float
    checkpoint_at: float | None = None
    rerun: bool = False  # its message was delivered again, so a lost hold is repeated
    has_standby: bool = False
    from_backup: bool = False  # the row was restored, so the run has probably ended long ago
    cancelled: bool = False  # an operator wants it to stop at its next checkpoint


@dataclass(frozen=True, slots=True)
class Dropped(StageData):
    """Will never run. It is kept until Celery has been told."""

    stage = Stage.DROPPED
    cause: str


#: Where a call may go from each stage. It may also leave from any, by being deleted.
TRANSITIONS: dict[type[StageData], tuple[type[StageData], ...]] = {
    # A tick that replaces its twin takes over the twin's stage. A watched call just runs.
    New: (Ready, Behind, Backlogged, Granted, Asleep, Expired, Standby, Running),
    Ready: (Throttled, Behind, Backlogged, Granted, Lapsed, Asleep, Restored, Suspended, Dropped),
    Throttled: (Ready, Behind, Backlogged, Asleep, Restored, Suspended, Dropped),
    Behind: (Ready, Asleep, Restored, Suspended, Dropped),
    Backlogged: (Ready, Behind, Asleep, Restored, Suspended, Dropped),
    Granted: (Running, Ready, Lapsed, Asleep, Restored, Suspended, Dropped),
    Lapsed: (Ready, Behind, Asleep, Restored, Suspended, Dropped),
    Asleep: (Ready, Restored, Suspended, Dropped),
    Expired: (Suspended,),
    Restored: (Ready, Dropped),
    Standby: (Ready, Dropped),
    Suspended: (Ready, Expired, Standby, Dropped),
    Running: (Ready,),
    Dropped: (),
}

#: In these stages a call waits for nothing but its turn.
QUEUEING = frozenset({Stage.READY, Stage.THROTTLED})
COMPETING = QUEUEING | {Stage.LAPSED}
#: In these stages a call is listed under its leases.
CLAIMING = COMPETING | {Stage.GRANTED, Stage.RUNNING}
WAITING = frozenset(state.stage for state in TRANSITIONS if issubclass(state, Queued))
#: In these stages a wake has been sent, or is about to be.
WAKING = frozenset({Stage.GRANTED, Stage.LAPSED})
