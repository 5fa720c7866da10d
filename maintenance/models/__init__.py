"""`Deferral` is public. The other tables belong to `maintenance.store`."""

from .alerts import Alarm, Failure, Notice
from .history import Action, DroppedTick, PastStreak, Run
from .queue import Call, Claim, Cursor, Installation, Lease, Lock, Message, Pause, StartLog
from .tasks import Deferral, JobState, PeriodicStep, ScheduleState, Task, UnguardedTask

__all__ = [
    "Action",
    "Alarm",
    "Call",
    "Claim",
    "Cursor",
    "Deferral",
    "DroppedTick",
    "Failure",
    "Installation",
    "JobState",
    "Lease",
    "Lock",
    "Message",
    "Notice",
    "PastStreak",
    "Pause",
    "PeriodicStep",
    "Run",
    "ScheduleState",
    "StartLog",
    "Task",
    "UnguardedTask",
]
