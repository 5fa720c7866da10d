"""Pairs each job that is bad, or has been, with its alarm."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from maintenance.rules.alerting import Alarm
from maintenance.rules.digests import digest
from maintenance.rules.records import JobState
from maintenance.rules.states import State
from maintenance.status.current import Status, TaskStatus
from maintenance.store.alerts import AlertState, Subject

#: Stands for a job in the one alert that says that no task's state can be known.
ALL_TASKS = Subject("", "", "")


class Observation(NamedTuple):
    """What a review sees of one job."""

    subject: Subject
    alarm: Alarm
    state: State | None  # as `advance` takes it
    status: TaskStatus | None = None  # of this job alone; None if nothing holds for it
    failure: JobState | None = None  # for good, since the last review


def observations(status: Status, stored: AlertState) -> Iterator[Observation]:
    overall = State.OK if status.sound else State.UNKNOWN
    yield Observation(ALL_TASKS, stored.alarm(ALL_TASKS.id), overall)
    if not status.sound:
        return  # one alert, not one for each task; and no job has been seen to recover

    alarmed = defaultdict[str, dict[str, Subject]](dict)
    for subject, _ in stored.alarms.values():
        alarmed[subject.task][subject.id] = subject
    failures = defaultdict[str, dict[str, JobState]](dict)
    for failure in stored.failures:
        failures[failure.task][failure.job.id] = failure

    # A forgotten task whose code is still there shows as new and unregistered.
    known = {t.name: t for t in status.tasks if t.state != State.NEW or t.facts.first_seen_at}
    for name, task in known.items():
        if task.severity or name in alarmed or name in failures or name in stored.of_tasks:
            yield from _of_task(task, stored, alarmed[name], failures[name])
    for name in sorted(stored.of_tasks.keys() - known.keys()):
        yield Observation(Subject(digest(name), name, ""), stored.of_tasks[name], None)
    for name in sorted(alarmed.keys() - known.keys() - {ALL_TASKS.task}):
        yield from (Observation(s, stored.alarm(s.id), None) for s in alarmed[name].values())


def _of_task(
    task: TaskStatus, stored: AlertState, alarmed: dict[str, Subject], failures: dict[str, JobState]
) -> Iterator[Observation]:
    jobs, from_format_1 = task.jobs(also=list(failures.values())), stored.of_tasks.get(task.name)
    for job_id in dict.fromkeys([*jobs, *alarmed]):
        job, alarm, failure = jobs.get(job_id), stored.alarm(job_id), failures.get(job_id)
        state = job.status.state if job and job.status.severity else State.OK
        if from_format_1 and not failure:
            # The task's alarm passes to its bad jobs. With none, it ends as the plain job's.
            inherits = state != State.OK if task.severity else job_id == task.plain_job.id
            alarm = from_format_1 if inherits else alarm
        subject = Subject(job_id, task.name, job.name) if job else alarmed[job_id]
        yield Observation(subject, alarm, state, job.status if job else None, failure)
