"""What an alert says: one payload for the signal, the log and every `NOTIFY` target."""

import re
from dataclasses import dataclass
from datetime import datetime

from maintenance.rules.alerting import Alarm, Change
from maintenance.rules.states import State
from maintenance.status.current import Status, TaskStatus
from maintenance.status.diagnosis import diagnose
from maintenance.values import utc
from maintenance.wording import duration, printable

#: Stands for a task's name in the one alert that says that no task's state can be read.
ALL_TASKS = ""
#: Titles go into mail headers, and into markup that not every service escapes.
_UNSAFE_IN_TITLE = re.compile(r"[^\w .:/-]")


@dataclass(frozen=True, slots=True)
class Alert:
    task_name: str  # empty if it concerns the status as a whole
    change: str  # raised, worsened, recovered or forgotten
    state: str  # empty for a forgotten task
    severity: int
    title: str
    message: str
    at: datetime
    since: datetime  # when the incident's first alert was raised


def compose(
    name: str, change: Change, alarm: Alarm, status: Status, task: TaskStatus | None, now: float
) -> Alert:
    if name == ALL_TASKS:
        state, severity = (State.UNKNOWN, status.severity) if status.error else (State.OK, 0)
        title = f"Task status {'cannot be read' if status.error else 'can be read again'}"
        sentences = [f"{title}."]
        if status.error:
            sentences = [f"{title}: {status.error}.", "No task can alert until it can."]
    elif task is None:
        title = f"{name} was forgotten"
        sentences = [f"{title}, which ends its alert."]
    else:
        state, severity = task.state, task.severity
        title = f"{name} {'has recovered' if change == Change.RECOVERED else f'is {state}'}"
        sentences = diagnose(status, task)

    if change == Change.RECOVERED:
        lasted = duration((alarm.good_since or now) - alarm.raised_at)
        sentences.append(f"It recovered {lasted} after its first alert.")
    elif change == Change.RAISED and alarm.calm_seconds:
        calm = duration(alarm.calm_seconds)
        sentences.append(f"It is flapping: it counts as recovered once it stays good for {calm}.")
    forgotten = change == Change.FORGOTTEN
    return Alert(
        task_name=name,
        change=str(change),
        state="" if forgotten else str(state),
        severity=0 if forgotten else severity,
        title=_UNSAFE_IN_TITLE.sub("_", title),
        message=printable(" ".join(sentences)),
        at=utc(now),
        since=utc(alarm.raised_at),
    )
