"""The list of the jobs that are in a bad state."""

from django.http import HttpRequest, HttpResponse

from maintenance.rules.states import State
from maintenance.status.bad_jobs import BadJob, bad_jobs
from maintenance.status.current import Status

from .base import StatusAdmin
from .listing import Facets, faceted, render_list, searched


def job_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    jobs = bad_jobs(status.tasks)
    facets: Facets[BadJob] = {
        "state": BadJob.states,
        "task": lambda job: [job.task.name],
        "error": lambda job: [f.detail for f in job.findings if f.state == State.FAILING],
    }
    listing = faceted(request, jobs, searched(request, jobs, BadJob.texts), facets)
    return render_list(admin, request, status, "jobs", **listing)
