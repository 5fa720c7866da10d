"""Sums up a range of runs for the report. The runs themselves are never fetched.

The range is cut into pages by time, and two pages are read at once. Each of a page's queries names
its tasks and reads only the index `maintenance_run_task`, so earlier history costs nothing.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from operator import add, sub
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import OuterRef, Subquery

from maintenance.models import Run, Task
from maintenance.rules.records import Result
from maintenance.store import database
from maintenance.store.batching import batches
from maintenance.store.dialects import dialect_of
from maintenance.store.session import Session

_TASKS_PER_QUERY = 200
#: At 17 bytes each, so many times fit in the 4 MB that MySQL is allowed to join.
_RUNS_PER_PAGE = 200_000
_CONNECTIONS = database.Connection(), database.Connection()
_SUCCEEDED = str(Result.SUCCEEDED)

_FROM_PAGE = (
    "FROM maintenance_run WHERE task IN ({tasks}) AND ended_at > %(start)s AND ended_at <= %(end)s "
    "AND (ended_at <= %(until)s OR started_at < %(until)s)"
)
_HELD = (
    "COUNT(*), SUM(CASE WHEN ended_at > %(until)s THEN %(until)s ELSE ended_at END "
    "- CASE WHEN started_at < %(since)s THEN %(since)s ELSE started_at END), "
    "COUNT(CASE WHEN shared THEN 1 END)"
)
_COUNTED = "is_first AND ended_at <= %(until)s"
_SUCCEEDED_AT = f"CASE WHEN result = '{_SUCCEEDED}' AND {_COUNTED} THEN ended_at END"
_BY_LEASE = f"SELECT lease, {_HELD} {_FROM_PAGE} GROUP BY lease"
_OTHER_ENDINGS = (
    f"SELECT task, job_name, lease, result, COUNT(*), MAX(ended_at) {_FROM_PAGE} "
    f"AND result <> '{_SUCCEEDED}' AND {_COUNTED} GROUP BY task, job_name, lease, result"
)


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

    def followed_by(self, later: "_Stretch") -> "Successes":
        _, runs, first, last, within = later
        gap = max(self.longest_gap or 0, first - (self.last or first), within)
        return Successes(self.before, self.runs + runs, self.first or first, last, gap or None)


class OtherEndings(NamedTuple):
    """Runs that did not succeed. One with several leases counts under the first."""

    task: str
    job_name: str
    lease: str
    result: str
    runs: int
    last_at: float


class _Stretch(NamedTuple):
    """A task's successes on one page."""

    task: str
    runs: int
    first: float
    last: float
    longest_gap: float


class _Page(NamedTuple):
    since: float  # the report's range
    until: float
    start: float  # the page has the runs that ended between these two
    end: float


class _PageTotals(NamedTuple):
    successes: list[_Stretch]
    leases: list[LeaseTotal]  # a lease may have several
    others: list[OtherEndings]


@dataclass(slots=True)
class RunTotals:
    successes: defaultdict[str, Successes]  # by task
    leases: dict[str, LeaseTotal] = field(default_factory=dict)
    others: dict[tuple[str, ...], OtherEndings] = field(default_factory=dict)

    def add(self, later: _PageTotals) -> None:
        for stretch in later.successes:
            self.successes[stretch.task] = self.successes[stretch.task].followed_by(stretch)
        for lease, *sums in later.leases:
            so_far = self.leases[lease][1:] if lease in self.leases else (0, 0, 0)
            self.leases[lease] = LeaseTotal(lease, *map(add, so_far, sums))
        for endings in later.others:
            runs = self.others[key].runs if (key := endings[:4]) in self.others else 0
            self.others[key] = endings._replace(runs=runs + endings.runs)


def read_run_totals(since: float, until: float, now: float) -> RunTotals:
    """Runs that have ended after `now` are left out: the caller has them as present holds."""
    totals = RunTotals(defaultdict(Successes, _last_successes(since)))
    project = database.django_connection()
    tasks = [task for (task,) in _select(project, dialect_of(project.vendor).tasks_with_runs)]

    def read(connection: database.Connection, page: _Page) -> _PageTotals:
        return connection.run(partial(_read_page, page, tasks))

    with ThreadPoolExecutor(len(_CONNECTIONS)) as threads:
        # Another thread could not see a test's data.
        each = map if database.in_test_transaction() else threads.map
        for found in each(read, cycle(_CONNECTIONS), _pages(since, until, now)):
            totals.add(found)
    return totals


def _pages(since: float, until: float, now: float) -> Iterator[_Page]:
    """Oldest first. They go on to `now`, since a run that began in the range may end after it."""
    ends = Run.objects.filter(ended_at__lte=now).order_by("ended_at")
    start = since
    while start < now:
        later = ends.filter(ended_at__gt=start).values_list("ended_at", flat=True)
        end = later[_RUNS_PER_PAGE:].first() or now
        yield _Page(*map(float, (since, until, start, end)))
        start = end


def _read_page(page: _Page, every_task: list[str], session: Session) -> _PageTotals:
    """Grouping by task needs no sort, and says all there is to say of most tasks."""
    select = partial(_select, session.connection, page=page)
    # One text of times for each task is ten times faster than a window function.
    times = session.dialect.joined_microseconds.format(_SUCCEEDED_AT)
    columns = f"task, MIN(lease), MAX(lease), {times}, {_HELD}"
    by_task = f"{session.dialect.select_long_texts} {columns} {_FROM_PAGE} GROUP BY task"
    totals = _PageTotals([], [], [])
    for tasks in batches(every_task, _TASKS_PER_QUERY):
        several_leases, other_endings = [], []
        for task, lease, last_lease, text, holds, *sums in select(by_task, tasks):
            if moments := sorted(json.loads(f"[{text or ''}]")):
                totals.successes.append(_stretch(task, moments))
            if len(moments) < holds:
                other_endings.append(task)
            if lease == last_lease:
                totals.leases.append(LeaseTotal(lease, holds, *sums))
            else:
                several_leases.append(task)
        if several_leases:
            totals.leases.extend(map(LeaseTotal._make, select(_BY_LEASE, several_leases)))
        if other_endings:
            totals.others.extend(map(OtherEndings._make, select(_OTHER_ENDINGS, other_endings)))
    return totals


def _stretch(task: str, microseconds: list[int]) -> _Stretch:
    gap = max(map(sub, microseconds[1:], microseconds), default=0)
    first, last = microseconds[0], microseconds[-1]
    return _Stretch(task, len(microseconds), first / 1e6, last / 1e6, gap / 1e6)


def _last_successes(since: float) -> dict[str, Successes]:
    earlier = Run.objects.filter(task=OuterRef("name"), result=_SUCCEEDED, ended_at__lte=since)
    last = Subquery(earlier.order_by("-ended_at").values("ended_at")[:1])
    return {task: Successes(moment) for task, moment in Task.objects.values_list("name", last)}


def _select(
    connection: BaseDatabaseWrapper,
    sql: str,
    tasks: Sequence[str] = (),
    *,
    page: _Page | None = None,
) -> list[Any]:
    names = {f"task{number}": task for number, task in enumerate(tasks)}
    params = {**(page._asdict() if page else {}), **names}
    with connection.cursor() as cursor:
        cursor.execute(sql.format(tasks=", ".join(f"%({x})s" for x in names)), params)
        return list(cursor.fetchall())
