"""The list of the jobs that are in a bad state, across all tasks."""

from collections.abc import Iterator
from typing import NamedTuple

from django.http import HttpRequest, HttpResponse

from maintenance.rules.states import RANK, Finding, State
from maintenance.status.current import Status, TaskStatus

from .base import StatusAdmin
from .listing import Facets, faceted, render_list, searched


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


def job_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    jobs = bad_jobs(status.tasks)
    facets: Facets[BadJob] = {
        "state": BadJob.states,
        "task": lambda job: [job.task.name],
        "error": lambda job: [f.detail for f in job.findings if f.state == State.FAILING],
    }
    listing = faceted(request, jobs, searched(request, jobs, BadJob.texts), facets)
    return render_list(admin, request, status, "jobs", **listing)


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
