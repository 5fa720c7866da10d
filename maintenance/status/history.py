"""Reads a range of history for the report. Runs are summed up by the database, never fetched."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db.models import Count, F, Max, Min, OuterRef, Q, Subquery, Sum
from django.db.models.functions import Greatest, Least

from maintenance.conf import config
from maintenance.models import Action, DroppedTick, PastStreak, Run, Task
from maintenance.rules.records import Result
from maintenance.store import database

from .current import Status

# The ORM cannot group over a window function, and the alternative is to fetch every run.
_GAPS = (
    "SELECT task, MIN(ended_at), MAX(ended_at), MAX(gap) FROM (SELECT task, ended_at, "
    "ended_at - LAG(ended_at) OVER (PARTITION BY task ORDER BY ended_at) AS gap FROM "
    "maintenance_run WHERE result = %s AND ended_at > %s AND ended_at <= %s) gaps GROUP BY task"
)
_STREAKS_PER_QUERY = 20_000


class RunTotal(NamedTuple):
    task: str
    lease: str
    result: str
    runs: int  # that ended in the range; one with several leases counts under the first
    holds: int  # that touch the range
    seconds: float  # held within the range


class Successes(NamedTuple):
    before: float | None = None  # the last one before the range
    first: float | None = None
    last: float | None = None
    longest_gap: float | None = None  # between two within the range


class StreakSummary(NamedTuple):
    task: str
    wait: float
    max_wait: float
    costs: dict[str, float]


def run_totals(since: float, until: float) -> list[RunTotal]:
    runs = Run.objects.filter(ended_at__gt=since, started_at__lt=until)
    totals = runs.values("task", "lease", "result").annotate(
        runs=Count("task", filter=Q(first=True, ended_at__lte=until)),
        holds=Count("*"),
        seconds=Sum(Least("ended_at", float(until)) - Greatest("started_at", float(since))),
    )
    return [RunTotal(**total) for total in totals]


def records_begin(status: Status, now: float) -> float:
    """Since when runs are on record: the installation, or as far back as history is kept."""
    oldest_run = Run.objects.order_by("ended_at").values_list("started_at", flat=True).first()
    installed_at = min((task.facts.first_seen_at or now for task in status.tasks), default=now)
    holds = (holder.hold.started_at for task in status.tasks for holder in task.facts.holds)
    return min(max(installed_at, now - config().keep_history), oldest_run or now, *holds)


def dropped_ticks(since: float, until: float) -> list[tuple[str, bool, int]]:
    """The task, whether they were replaced, and how many."""
    ticks = DroppedTick.objects.filter(dropped_at__gt=since, dropped_at__lte=until)
    return list(ticks.values_list("task", "replaced").annotate(Count("id")))


def job_failures(since: float, until: float) -> list[tuple[str, str, str, int, float]]:
    """For each job with failed runs: the task, its name and first lease, how many, and the last."""
    failed = Run.objects.filter(
        result__in=[str(Result.FAILED), str(Result.LOST)],
        ended_at__gt=since,
        ended_at__lte=until,
        first=True,
    )
    jobs = failed.values_list("task", "job_name", "lease")
    return list(jobs.annotate(Count("id"), Max("ended_at")))


def successes(since: float, until: float) -> dict[str, Successes]:
    succeeded = str(Result.SUCCEEDED)
    earlier = Run.objects.filter(task=OuterRef("name"), result=succeeded, ended_at__lte=since)
    last = Subquery(earlier.order_by("-ended_at").values("ended_at")[:1])
    found = {task: Successes(moment) for task, moment in Task.objects.values_list("name", last)}
    with database.django_connection().cursor() as cursor:
        cursor.execute(_GAPS, [succeeded, since, until])
        for task, *within in cursor.fetchall():
            found[task] = Successes(found.get(task, Successes()).before, *within)
    return found


def streaks(since: float, until: float) -> Iterator[StreakSummary]:
    """The ended streaks that touch the range, oldest first, a page at a time."""
    touching = PastStreak.objects.filter(ended_at__gt=since, opened_at__lt=until)
    # "+ 0" keeps the planner from walking the primary key through all of history.
    ids = touching.aggregate(first=Min(F("id") + 0), last=Max(F("id") + 0))
    rows = touching.order_by("id").values_list("task", "longest_wait", "max_wait", "costs")
    for start in range(ids["first"] or 0, (ids["last"] or -1) + 1, _STREAKS_PER_QUERY):
        page = list(rows.filter(id__gte=start, id__lt=start + _STREAKS_PER_QUERY))
        # One parse for the page is several times faster than one for each row.
        costs = json.loads(f"[{','.join(row[3] for row in page)}]")
        for (task, wait, max_wait, _), cost in zip(page, costs, strict=True):
            yield StreakSummary(task, wait, max_wait, cost)


def actions(since: float, until: float) -> list[tuple[Any, ...]]:
    done = Action.objects.filter(done_at__gt=since, done_at__lte=until).order_by("done_at", "id")
    return list(done.values_list("done_at", "actor", "verb", "scope", "name", "detail", "reason"))
