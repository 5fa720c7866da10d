"""The lists of tasks and of streaks, worst first."""

from functools import partial
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse

from maintenance.rules.states import Finding
from maintenance.status.bad_jobs import texts_of
from maintenance.status.current import Status, TaskStatus

from .base import StatusAdmin
from .listing import Facets, faceted, render_list, search_in, wanted
from .search import Search


class TaskRow(NamedTuple):
    task: TaskStatus
    finding: Finding | None  # the worst of those that the search and the filters ask about
    others: int  # bad jobs besides that one


def task_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    facets: Facets[TaskStatus] = {
        "schedule": partial(_schedule, status.now or 0),
        "kind": lambda task: ["watched" if task.facts.spec.watched else "guarded"],
    }
    listing = _listing(request, status.tasks, facets)
    row = partial(_row, search_in(request), wanted(request, "state"), wanted(request, "lease"))
    return render_list(admin, request, status, "tasks", shown_as=row, **listing)


def streak_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    tasks = [task for task in status.tasks if task.facts.streak]
    facets: Facets[TaskStatus] = {
        "reason": lambda task: [task.facts.streak.reason] if task.facts.streak else []
    }
    return render_list(admin, request, status, "streaks", **_listing(request, tasks, facets))


def leases_of(task: TaskStatus) -> list[str]:
    """The leases that the task always takes, and those its calls hold or wait for now."""
    present = (name for finding in task.findings for name in finding.lease_set)
    return list(dict.fromkeys((*task.usual_leases, *present)))


def _listing(
    request: HttpRequest, tasks: list[TaskStatus], more: Facets[TaskStatus]
) -> dict[str, Any]:
    search = search_in(request)
    rows = [task for task in tasks if not search or _is_found(search, task)]
    return faceted(request, tasks, rows, {"state": _states, **more, "lease": leases_of})


def _row(search: Search, state: str, lease: str, task: TaskStatus) -> TaskRow:
    def is_asked_about(finding: Finding) -> bool:
        return (
            state in ("", finding.state)
            and (not lease or lease in (finding.lease_set or task.usual_leases))
            and search.matches([*texts_of(task, finding), *task.usual_leases])
        )

    finding = next(filter(is_asked_about, task.findings), None)
    if finding and task.severity and not finding.severity:
        finding = None
    return TaskRow(task, finding, len(task.troubles()) - bool(finding and finding.severity))


def _states(task: TaskStatus) -> list[str]:
    return [*task.bad_states] or [task.state]


def _schedule(now: float, task: TaskStatus) -> list[str]:
    schedules = task.facts.schedules
    if not schedules:
        return ["none"]
    if not any(schedule.enabled for schedule in schedules):
        return ["disabled"]
    return ["enabled", "missed"] if task.missed_schedules(now) else ["enabled"]


def _is_found(search: Search, task: TaskStatus) -> bool:
    schedules = (schedule.name for schedule in task.facts.schedules)
    blocker = task.facts.streak.blocked_by if task.facts.streak else ""
    return search.matches([task.name, blocker, *leases_of(task), *schedules]) or any(
        search.matches(texts_of(task, finding)) for finding in task.findings
    )
