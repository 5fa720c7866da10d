"""`Deferral` is public. The other tables belong to `maintenance.store`."""

from .alerts import Alarm, Notice
from .history import Action, PastStreak, Run
from .queue import Call, Claim, Cursor, Latch, Lease, Message, Pause
from .tasks import Chore, Deferral, Schedule, Standing, Task

__all__ = [
    "Action",
    "Alarm",
    "Call",
    "Chore",
    "Claim",
    "Cursor",
    "Deferral",
    "Latch",
    "Lease",
    "Message",
    "Notice",
    "PastStreak",
    "Pause",
    "Run",
    "Schedule",
    "Standing",
    "Task",
]
