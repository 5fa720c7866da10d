"""One task: why it is in its state, its place in the queue, and its history."""

import json
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse

from maintenance.models import Action, PastStreak, Run
from maintenance.rules.calls import Call
from maintenance.rules.records import Scope
from maintenance.status.current import Status, TaskStatus
from maintenance.status.diagnosis import diagnose
from maintenance.status.queues import places_of
from maintenance.wording import label

from .base import StatusAdmin, name_in
from .log import latest_actions
from .overview import leases_of

_PAGE = 20
_MOST_LEASES = 10


class History(NamedTuple):
    rows: list[Any]
    newer: str  # links, where there is such a page
    older: str


class Cost(NamedTuple):
    blocker: str  # or the reason, where no task was to blame
    is_task: bool
    present: float
    past: float
    share: str  # of the worst blocker's total, in percent


def task_page(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    name = name_in(request)
    task = status.task(name)
    runs = _history(request, "runs", Run.objects.filter(task=name, first=True))
    streaks = _history(request, "streaks", PastStreak.objects.filter(task=name))
    actions = latest_actions(Action.objects.filter(scope=str(Scope.TASK), name=name))
    # A forgotten task keeps its history, and other pages link to it.
    if not (task or runs.rows or streaks.rows or actions):
        raise Http404("No guarded task has this name.")
    for streak in streaks.rows:
        streak.blockers = Counter(json.loads(streak.costs)).most_common()
    places = places_of(status, name, status.leases)
    return admin.render(
        request,
        status,
        "task",
        title=label(name),
        name=name,
        task=task,
        diagnosis=task and diagnose(status, task),
        pause=next((p for p in status.pauses if (p.scope, p.name) == (Scope.TASK, name)), None),
        leases=task and leases_of(task)[:_MOST_LEASES],
        holds=_holds(task),
        places=sorted(places, key=lambda place: place.waiter.call.deadline)[:_MOST_LEASES],
        costs=_costs(status, task, [dict(streak.blockers) for streak in streaks.rows]),
        streaks=streaks,
        runs=runs,
        actions=actions,
    )


def _history(request: HttpRequest, parameter: str, rows: QuerySet[Any]) -> History:
    """One page, newest first. Counting the rest would cost more than reading it."""
    asked = request.GET.get(parameter, "")
    page = max(1, int(asked)) if asked.isdecimal() and len(asked) < 7 else 1
    found = list(rows.order_by("-ended_at")[(page - 1) * _PAGE : page * _PAGE + 1])

    def link(number: int) -> str:
        return f"?{urlencode({**request.GET.dict(), parameter: number})}#{parameter}"

    newer, older = link(page - 1) if page > 1 else "", link(page + 1) if found[_PAGE:] else ""
    return History(found[:_PAGE], newer, older)


def _holds(task: TaskStatus | None) -> list[tuple[str, Call]]:
    holds = sorted(task.facts.holds if task else (), key=lambda call: call.hold.started_at)
    return [(lease, call) for call in holds for lease in call.leases][:_MOST_LEASES]


def _costs(status: Status, task: TaskStatus | None, past: list[dict[str, float]]) -> list[Cost]:
    streak = task.facts.streak if task else None
    present = streak.costs_at(status.now or 0) if streak else {}
    totals: dict[str, float] = {}
    for costs in (present, *past):
        for blocker, seconds in costs.items():
            totals[blocker] = totals.get(blocker, 0) + seconds
    worst_first = sorted(filter(totals.get, totals), key=totals.__getitem__, reverse=True)[:_PAGE]
    return [
        Cost(
            blocker,
            status.task(blocker) is not None,
            present.get(blocker, 0),
            sum(costs.get(blocker, 0) for costs in past),
            f"{totals[blocker] / totals[worst_first[0]]:.1%}",
        )
        for blocker in worst_first
    ]
