"""The lists of tasks and of streaks, worst first."""

from collections import Counter
from collections.abc import Callable, Collection

from django.http import HttpRequest, HttpResponse

from maintenance.status.current import Status, TaskStatus
from maintenance.wording import label

from .base import StatusAdmin
from .listing import Filter, Listing, filtered, searched

#: A filter offers the most common values. The search finds the others.
_MOST_OPTIONS = 15
Facets = dict[str, Callable[[TaskStatus], Collection[str]]]


def task_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    facets: Facets = {"schedule": _schedule}
    return admin.render(request, status, "tasks", cl=_listing(admin, request, status.tasks, facets))


def streak_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    tasks = [task for task in status.tasks if task.facts.streak]
    facets: Facets = {
        "reason": lambda task: [task.facts.streak.reason] if task.facts.streak else []
    }
    return admin.render(request, status, "streaks", cl=_listing(admin, request, tasks, facets))


def leases_of(task: TaskStatus) -> list[str]:
    """Those it always takes, and those its calls hold or wait for now."""
    spec = task.facts.spec
    present = (name for finding in task.findings for name in finding.lease_set)
    return list(dict.fromkeys((*(spec.leases if spec.fixed else ()), *present)))


def _listing(
    admin: StatusAdmin, request: HttpRequest, tasks: list[TaskStatus], more: Facets
) -> Listing:
    facets: Facets = {"state": lambda task: [task.state], **more, "lease": leases_of}
    filters, rows = [], searched(request, tasks, _texts)
    for title, values in facets.items():
        counts = Counter(value for task in tasks for value in values(task))
        common = {value for value, _ in counts.most_common(_MOST_OPTIONS)}
        options = {
            value: f"{label(value)} ({n:,})" for value, n in counts.items() if value in common
        }
        filters.append(Filter(title, options))
        rows = filtered(request, rows, title, values)
    return Listing(admin, request, rows, len(tasks), filters)


def _schedule(task: TaskStatus) -> list[str]:
    schedules = task.facts.schedules
    if not schedules:
        return ["none"]
    return ["enabled" if any(schedule.enabled for schedule in schedules) else "disabled"]


def _texts(task: TaskStatus) -> list[str]:
    schedules = (schedule.name for schedule in task.facts.schedules)
    blocker = task.facts.streak.blocked_by if task.facts.streak else ""
    return [task.name, blocker, *leases_of(task), *schedules]
