"""Puts what is wrong at the top of the admin's index, whichever template draws that."""

from collections import Counter
from functools import wraps
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.template.response import TemplateResponse

from maintenance.status.bad_jobs import bad_jobs
from maintenance.status.current import read_status
from maintenance.status.next_steps import step_for_database

_MOST_JOBS = 5


def add_to(site: AdminSite) -> None:
    index = site.index

    @wraps(index)
    def index_with_trouble(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        response = index(request, *args, **kwargs)
        drawn_later = isinstance(response, TemplateResponse) and not response.is_rendered
        if drawn_later and request.user.has_perm("maintenance.view_task"):
            response.context_data = {
                **(response.context_data or {}),
                "maintenance_index": response.resolve_template(response.template_name),
                # The template calls this, so that the status is read outside ATOMIC_REQUESTS.
                "maintenance_trouble": _trouble,
            }
            response.template_name = "admin/maintenance/front_page.html"
        return response

    site.index = index_with_trouble  # type: ignore[method-assign]


def _trouble() -> dict[str, Any]:
    status = read_status()
    if not status.sound:
        return {"status": status, "step": step_for_database(status)}
    jobs = bad_jobs(status.tasks)
    return {
        "status": status,
        "counts": list(Counter(state for job in jobs for state in job.states()).items()),
        "watched": (watched := sum(task.facts.spec.watched for task in status.tasks)),
        "guarded": len(status.tasks) - watched,
        "worst": jobs[:_MOST_JOBS],
        "missed": sum(len(task.missed_schedules(status.now or 0)) for task in status.tasks),
    }
