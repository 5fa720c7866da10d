"""What an alert says: one payload for the signal, the log and every `NOTIFY` target."""

import re
from dataclasses import dataclass
from datetime import datetime

from maintenance.rules.alerting import Alarm, Change
from maintenance.rules.states import State, failure_of
from maintenance.status.current import Status, TaskStatus
from maintenance.status.diagnosis import explain
from maintenance.status.next_steps import next_step, step_for_database
from maintenance.values import utc
from maintenance.wording import duration, printable, with_job

from .observations import ALL_TASKS, Observation

#: Titles go into mail headers, and into markup that not every service escapes.
_UNSAFE_IN_TITLE = re.compile(r"[^\w .:/-]")


@dataclass(frozen=True, slots=True)
class Alert:
    task_name: str  # empty if it concerns the status as a whole
    change: str  # raised, worsened, recovered or forgotten
    state: str  # empty for a forgotten task or job
    severity: int
    title: str
    message: str
    at: datetime
    since: datetime  # when the incident's first alert was raised
    job: str = ""  # empty if the task's name says it all
    job_id: str = ""  # the same in every alert of one job


def compose(
    seen: Observation, change: Change, state: State, alarm: Alarm, status: Status, now: float
) -> Alert:
    subject, severity = seen.subject, 0
    job = subject.job_name
    step: list[str] = []
    who = with_job(subject.task, job)
    if subject == ALL_TASKS:
        severity = 0 if status.sound else status.severity
        title, sentences = _of_all_tasks(status)
        step = [] if status.sound else [step_for_database(status)]
    elif change == Change.FORGOTTEN:
        title = f"{subject.task} was forgotten"
        sentences = [f"{who} was forgotten, which ends its alert."]
    elif change == Change.RECOVERED:
        title = f"{subject.task} has recovered"
        state = seen.status.state if seen.status else state
        sentences = explain(status, seen.status) if seen.status else [f"{who} ok."]
    else:
        title = f"{subject.task} is {state}"
        severity, sentences, step = _of_bad_job(seen, state, status, now)

    if change == Change.RECOVERED:
        lasted = duration((alarm.good_since or now) - alarm.raised_at)
        sentences.append(f"It recovered {lasted} after its first alert.")
    elif change == Change.RAISED and alarm.calm_seconds:
        calm = duration(alarm.calm_seconds)
        sentences.append(f"It is flapping: it counts as recovered once it stays good for {calm}.")
    if job not in ("", subject.task):
        title += ": " + job.replace("=", " ").replace(", ", " / ")
    return Alert(
        task_name=subject.task,
        change=str(change),
        state="" if change == Change.FORGOTTEN else str(state),
        severity=severity,
        title=_UNSAFE_IN_TITLE.sub("_", title),
        message=printable(" ".join([*sentences, *step])),
        at=utc(now),
        since=utc(alarm.raised_at),
        job=printable(job),
        job_id=subject.id,
    )


def _of_all_tasks(status: Status) -> tuple[str, list[str]]:
    if status.sound:
        return "Task status can be read again", ["Task status can be read again."]
    title = "Task status cannot be read" if status.error else "No task can start"
    cause = status.error or status.refusal
    return title, [f"{title}: {cause}.", "No task can alert until that is mended."]


def _of_bad_job(
    seen: Observation, state: State, status: Status, now: float
) -> tuple[int, list[str], list[str]]:
    """The severity, the explanation and the next step."""
    assert seen.status
    findings, over = seen.status.findings, False
    if seen.failure and not any(finding.state == State.FAILING for finding in findings):
        findings, over = [*findings, failure_of(seen.failure, status.now or now)], True
    # The news goes first, even if something worse was announced before.
    findings = sorted(findings, key=lambda finding: finding.state != state)
    task = TaskStatus(seen.status.facts, findings)
    if over:
        sentences = [*explain(status, task), "A later run has succeeded."]
        return task.severity, sentences, next_step(status, seen.status)
    return task.severity, explain(status, task), next_step(status, task)
