"""The past streaks and runs on a task's page, as its forms narrow and order them."""

import json
from argparse import ArgumentTypeError
from collections import Counter, defaultdict
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.db.models import Q, QuerySet
from django.http import HttpRequest

from maintenance import times
from maintenance.models import PastStreak, Run
from maintenance.status.current import Status

from .listing import search_in, wanted
from .search import in_any

_PAGE = 20


class History(NamedTuple):
    rows: list[Any]
    newer: str  # links, where there is such a page
    older: str


class Range(NamedTuple):
    since: float
    until: float
    error: str = ""


class Cost(NamedTuple):
    blocker: str  # or the reason, where no task was to blame
    is_task: bool
    present: float
    past: float
    share: str  # of the worst blocker's total, in percent


def range_in(request: HttpRequest, now: float) -> Range:
    """All of history, unless the request has a range that can be read."""
    try:
        since, until = (
            times.date_or_age(text).at(now) if (text := wanted(request, key).strip()) else default
            for key, default in (("since", 0.0), ("until", now))
        )
    except ArgumentTypeError as error:
        return Range(0, now, str(error))
    return Range(since, until) if since < until else Range(0, now, "The range is empty.")


def past_streaks(request: HttpRequest, task: str, within: Range) -> History:
    order = ["-longest_wait"] if wanted(request, "order") == "wait" else []
    streaks = _page(request, "streaks", _touching(task, within).order_by(*order, "-ended_at"))
    for streak in streaks.rows:
        streak.blockers = Counter(json.loads(streak.costs)).most_common()
    return streaks


def costs(status: Status, name: str, within: Range) -> list[Cost]:
    """A streak that crosses an edge of the range counts in full, as in the report."""
    streak = task.facts.streak if (task := status.task(name)) else None
    present = streak.costs_at(status.now or 0) if streak and streak.opened_at < within.until else {}
    past = defaultdict[str, float](float)
    # One parse for all is several times faster than one for each row.
    for cost in json.loads(
        f"[{','.join(_touching(name, within).values_list('costs', flat=True))}]"
    ):
        for blocker, seconds in cost.items():
            past[blocker] += seconds
    totals = {blocker: present.get(blocker, 0) + past[blocker] for blocker in {**present, **past}}
    worst_first = sorted(filter(totals.get, totals), key=totals.__getitem__, reverse=True)[:_PAGE]
    return [
        Cost(
            blocker,
            status.task(blocker) is not None,
            present.get(blocker, 0),
            past[blocker],
            f"{totals[blocker] / totals[worst_first[0]]:.1%}",
        )
        for blocker in worst_first
    ]


def runs(request: HttpRequest, task: str) -> History:
    found = Run.objects.filter(task=task, first=True)
    # A run has a row of its own for each lease after the first.
    further = Run.objects.filter(task=task, first=False)
    for parameter, column in (("job", "job_id"), ("result", "result")):
        if value := wanted(request, parameter):
            found = found.filter(**{column: value})
    for pattern in search_in(request).patterns:
        by_lease = Q(call_id__in=further.filter(in_any(pattern, "lease")).values("call_id"))
        columns = ("job_name", "lease", "error", "host", "task_id")
        found = found.filter(in_any(pattern, *columns) | by_lease)
    page = _page(request, "runs", found.order_by("-ended_at"))
    rows = further.filter(ended_at__in=[run.ended_at for run in page.rows])
    leases = list(rows.order_by("lease").values_list("call_id", "ended_at", "lease", "shared"))
    for run in page.rows:
        others = (row[2:] for row in leases if row[:2] == (run.call_id, run.ended_at))
        held = [(run.lease, run.shared), *others]
        run.leases = [lease for lease, _ in held if lease]
        run.shared_leases = [lease for lease, shared in held if shared]
    return page


def _touching(task: str, within: Range) -> QuerySet[PastStreak]:
    return PastStreak.objects.filter(
        task=task, ended_at__gt=within.since, opened_at__lt=within.until
    )


def _page(request: HttpRequest, parameter: str, rows: QuerySet[Any]) -> History:
    """Counting the rest would cost more than reading it."""
    asked = request.GET.get(parameter, "")
    page = max(1, int(asked)) if asked.isdecimal() and len(asked) < 7 else 1
    found = list(rows[(page - 1) * _PAGE : page * _PAGE + 1])

    def link(number: int) -> str:
        return f"?{urlencode({**request.GET.dict(), parameter: number})}#{parameter}"

    newer, older = link(page - 1) if page > 1 else "", link(page + 1) if found[_PAGE:] else ""
    return History(found[:_PAGE], newer, older)
