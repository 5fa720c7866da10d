"""Sums up a range of runs for the report. The runs themselves are never fetched.

Each query names its tasks and reads only the index `maintenance_run_task`. So its cost follows the
range, however much other history there is.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import sub
from typing import Any, NamedTuple

from django.db.models import Count, Max, Min, OuterRef, Q, QuerySet, Subquery, Sum
from django.db.models.functions import Greatest, Least

from maintenance.models import Run, Task
from maintenance.rules.records import Result
from maintenance.store import database
from maintenance.store.batching import batches
from maintenance.store.dialects import Dialect, dialect_of
from maintenance.store.session import marks

_TASKS_PER_QUERY = 200
#: At 17 bytes each, so many times fit in the megabyte that MySQL is allowed to join.
_RUNS_PER_PAGE = 40_000
_SUCCEEDED = str(Result.SUCCEEDED)


class LeaseTotal(NamedTuple):
    lease: str  # empty for runs that took none
    holds: int  # that touch the range
    seconds: float  # held within the range
    shared: int  # how many of the holds were


class Successes(NamedTuple):
    before: float | None = None  # the last one before the range
    runs: int = 0
    first: float | None = None
    last: float | None = None
    longest_gap: float | None = None  # between two within the range

    def followed_by(self, microseconds: list[int]) -> "Successes":
        first, last = microseconds[0] / 1e6, microseconds[-1] / 1e6
        within = max(map(sub, microseconds[1:], microseconds), default=0) / 1e6
        gap = max(self.longest_gap or 0, first - (self.last or first), within)
        runs = self.runs + len(microseconds)
        return Successes(self.before, runs, self.first or first, last, gap or None)


class OtherEndings(NamedTuple):
    """Runs that did not succeed. One with several leases counts under the first."""

    task: str
    job_name: str
    lease: str
    result: str
    runs: int
    last_at: float


class RunTotals(NamedTuple):
    leases: list[LeaseTotal]  # a lease may have several
    successes: defaultdict[str, Successes]  # by task
    others: list[OtherEndings]


def read_run_totals(since: float, until: float, now: float) -> RunTotals:
    """Runs that have ended after `now` are left out: the caller has them as present holds."""
    totals = RunTotals([], defaultdict(Successes, _last_successes(since)), [])
    touching = Run.objects.filter(ended_at__gt=since, ended_at__lte=now, started_at__lt=until)
    every = [task for (task,) in _select(_dialect().tasks_with_runs)]
    for tasks in batches(every, _TASKS_PER_QUERY):
        rows = _add_leases(totals, touching, tasks, since, until)
        for page in _pages(rows, since, until):
            for task, moments in _success_times(*page):
                totals.successes[task] = totals.successes[task].followed_by(moments)
        mixed = [task for task, count in rows.items() if count != totals.successes[task].runs]
        totals.others.extend(_other_endings(mixed, since, until))
    return totals


def _add_leases(
    totals: RunTotals, runs: QuerySet[Run], tasks: Sequence[str], since: float, until: float
) -> dict[str, int]:
    """Returns how many rows each task has. Grouping by task needs no sort, so that comes first."""
    held = {
        "holds": Count("*"),
        "seconds": Sum(Least("ended_at", float(until)) - Greatest("started_at", float(since))),
        "sharing": Count("task", filter=Q(shared=True)),
    }
    by_task = runs.filter(task__in=tasks).values_list("task").annotate(Min("lease"), Max("lease"))
    rows, with_several = {}, []
    for task, lease, last_lease, holds, *sums in by_task.annotate(**held):
        rows[task] = holds
        if lease == last_lease:
            totals.leases.append(LeaseTotal(lease, holds, *sums))
        else:
            with_several.append(task)
    by_lease = runs.filter(task__in=with_several).values_list("lease").annotate(**held)
    totals.leases.extend(map(LeaseTotal._make, by_lease))
    return rows


def _pages(
    rows: dict[str, int], since: float, until: float
) -> Iterator[tuple[list[str], float, float]]:
    """Tasks and a range, with a bounded number of rows. A task's pages come oldest first."""
    tasks, room = list[str](), _RUNS_PER_PAGE
    for task, count in rows.items():
        if count > _RUNS_PER_PAGE:
            ends = Run.objects.filter(task=task, ended_at__lte=until).order_by("ended_at")
            start = since
            while start < until:
                later = ends.filter(ended_at__gt=start).values_list("ended_at", flat=True)
                end = later[_RUNS_PER_PAGE:].first() or until
                yield [task], start, end
                start = end
            continue
        if count > room:
            yield tasks, since, until
            tasks, room = [], _RUNS_PER_PAGE
        tasks.append(task)
        room -= count
    if tasks:
        yield tasks, since, until


def _success_times(tasks: list[str], since: float, until: float) -> Iterator[tuple[str, list[int]]]:
    """In microseconds. One text for each task is ten times faster than a window function."""
    sql = (
        f"{_dialect().select_joined_ends}, task FROM maintenance_run "
        f"WHERE task IN ({marks(tasks)}) AND ended_at > %s AND ended_at <= %s "
        "AND result = %s AND is_first GROUP BY task"
    )
    for text, task in _select(sql, *tasks, float(since), float(until), _SUCCEEDED):
        yield task, sorted(json.loads(f"[{text}]"))


def _other_endings(tasks: list[str], since: float, until: float) -> Iterator[OtherEndings]:
    ended = Run.objects.filter(task__in=tasks, ended_at__gt=since, ended_at__lte=until, first=True)
    jobs = ended.exclude(result=_SUCCEEDED).values_list("task", "job_name", "lease", "result")
    return map(OtherEndings._make, jobs.annotate(Count("task"), Max("ended_at")))


def _last_successes(since: float) -> dict[str, Successes]:
    earlier = Run.objects.filter(task=OuterRef("name"), result=_SUCCEEDED, ended_at__lte=since)
    last = Subquery(earlier.order_by("-ended_at").values("ended_at")[:1])
    return {task: Successes(moment) for task, moment in Task.objects.values_list("name", last)}


def _dialect() -> Dialect:
    return dialect_of(database.django_connection().vendor)


def _select(sql: str, *params: str | float) -> list[Any]:
    with database.django_connection().cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())
