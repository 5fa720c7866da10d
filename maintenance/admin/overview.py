"""The lists of tasks and of streaks, worst first."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from django.http import HttpRequest, HttpResponse

from maintenance.status.current import Status, TaskStatus
from maintenance.wording import label

from .base import StatusAdmin
from .listing import filtered, render_list, searched

#: A filter offers the most common values. The search finds the others.
_MOST_OPTIONS = 15
Facets = dict[str, Callable[[TaskStatus], Collection[str]]]


def task_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    listing = _listing(request, status.tasks, {"schedule": _schedule})
    return render_list(admin, request, status, "tasks", **listing)


def streak_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    tasks = [task for task in status.tasks if task.facts.streak]
    facets: Facets = {
        "reason": lambda task: [task.facts.streak.reason] if task.facts.streak else []
    }
    return render_list(admin, request, status, "streaks", **_listing(request, tasks, facets))


def leases_of(task: TaskStatus) -> list[str]:
    """The leases that the task always takes, and those its calls hold or wait for now."""
    spec = task.facts.spec
    present = (name for finding in task.findings for name in finding.lease_set)
    return list(dict.fromkeys((*(spec.leases if spec.fixed else ()), *present)))


def _listing(request: HttpRequest, tasks: list[TaskStatus], more: Facets) -> dict[str, Any]:
    facets: Facets = {"state": lambda task: [task.state], **more, "lease": leases_of}
    filters, rows = {}, searched(request, tasks, _texts)
    for title, values in facets.items():
        counts = Counter(value for task in tasks for value in values(task))
        common = {value for value, _ in counts.most_common(_MOST_OPTIONS)}
        filters[title] = {
            value: f"{label(value)} ({n:,})" for value, n in counts.items() if value in common
        }
        rows = filtered(request, rows, title, values)
    return {"rows": rows, "total": len(tasks), "filters": filters}


def _schedule(task: TaskStatus) -> list[str]:
    schedules = task.facts.schedules
    if not schedules:
        return ["none"]
    return ["enabled" if any(schedule.enabled for schedule in schedules) else "disabled"]


def _texts(task: TaskStatus) -> list[str]:
    schedules = (schedule.name for schedule in task.facts.schedules)
    blocker = task.facts.streak.blocked_by if task.facts.streak else ""
    jobs = (finding.job.name for finding in task.findings if finding.job)
    return [task.name, blocker, *leases_of(task), *schedules, *jobs]
