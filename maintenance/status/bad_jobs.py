"""The jobs that are in a bad state, across tasks."""

from collections.abc import Iterator
from typing import NamedTuple

from maintenance.rules.states import RANK, Finding, State

from .current import TaskStatus


class BadJob(NamedTuple):
    task: TaskStatus
    id: str
    findings: list[Finding]  # the worst of each bad state, worst first

    @property
    def name(self) -> str:
        return self.task.job_name(self.findings[0])

    @property
    def leases(self) -> list[str]:
        return list(dict.fromkeys(name for found in self.findings for name in found.lease_set))

    def states(self) -> list[State]:
        return [finding.state for finding in self.findings]

    def texts(self) -> Iterator[str]:
        for finding in self.findings:
            yield from texts_of(self.task, finding)


def bad_jobs(tasks: list[TaskStatus]) -> list[BadJob]:
    """Worst first."""
    jobs: dict[str, BadJob] = {}
    for task in tasks:
        for finding in task.findings:
            if finding.severity:
                job_id = task.job_of(finding).id
                job = jobs.setdefault(job_id, BadJob(task, job_id, []))
                if finding.state not in job.states():
                    job.findings.append(finding)
    return sorted(jobs.values(), key=lambda job: RANK[job.findings[0].state])


def texts_of(task: TaskStatus, finding: Finding) -> list[str]:
    """What a search finds one job by. Nothing of its task's other jobs is among them."""
    return [task.name, task.job_name(finding), finding.detail, *finding.lease_set]
