"""Pairs each job that is bad, or has been, with its alarm."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from maintenance.rules.alerting import Alarm
from maintenance.rules.digests import digest
from maintenance.rules.records import JobState
from maintenance.rules.states import State
from maintenance.status.current import Status, TaskStatus
from maintenance.store.alerts import Ledger, Subject

#: Stands for a job in the one alert that says that no task's state can be known.
ALL_TASKS = Subject("", "", "")


class Sighting(NamedTuple):
    """What a review sees of one job."""

    subject: Subject
    alarm: Alarm
    state: State | None  # as `advance` takes it
    status: TaskStatus | None = None  # of this job alone; None if nothing holds for it
    failure: JobState | None = None  # for good, since the last review


def sightings(status: Status, ledger: Ledger) -> Iterator[Sighting]:
    overall = State.OK if status.sound else State.UNKNOWN
    yield Sighting(ALL_TASKS, ledger.alarm(ALL_TASKS.id), overall)
    if not status.sound:
        return  # one alert, not one for each task; and no job has been seen to recover

    watched = defaultdict[str, dict[str, Subject]](dict)
    for subject, _ in ledger.alarms.values():
        watched[subject.task][subject.id] = subject
    failures = defaultdict[str, dict[str, JobState]](dict)
    for failure in ledger.failures:
        failures[failure.task][failure.job.id] = failure

    # A forgotten task whose code is still there shows as new and unregistered.
    known = {t.name: t for t in status.tasks if t.state != State.NEW or t.facts.first_seen_at}
    for name, task in known.items():
        if task.severity or name in watched or name in failures or name in ledger.of_tasks:
            yield from _of_task(task, ledger, watched[name], failures[name])
    for name in sorted(ledger.of_tasks.keys() - known.keys()):
        yield Sighting(Subject(digest(name), name, ""), ledger.of_tasks[name], None)
    for name in sorted(watched.keys() - known.keys() - {ALL_TASKS.task}):
        yield from (Sighting(s, ledger.alarm(s.id), None) for s in watched[name].values())


def _of_task(
    task: TaskStatus, ledger: Ledger, watched: dict[str, Subject], failures: dict[str, JobState]
) -> Iterator[Sighting]:
    jobs, from_format_1 = task.jobs(also=list(failures.values())), ledger.of_tasks.get(task.name)
    for job_id in dict.fromkeys([*jobs, *watched]):
        job, alarm, failure = jobs.get(job_id), ledger.alarm(job_id), failures.get(job_id)
        state = job.status.state if job and job.status.severity else State.OK
        if from_format_1 and not failure:
            # The task's alarm passes to its bad jobs. With none, it ends as the plain job's.
            is_heir = state != State.OK if task.severity else job_id == task.plain_job.id
            alarm = from_format_1 if is_heir else alarm
        subject = Subject(job_id, task.name, job.name) if job else watched[job_id]
        yield Sighting(subject, alarm, state, job.status if job else None, failure)
