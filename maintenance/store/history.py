"""Reads a range of history for the report. Runs are summed up by the database, never fetched."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from maintenance.rules.records import Result

from . import database
from .session import Row

_SUCCESS = f"result = '{Result.SUCCEEDED}'"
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
    rows = _select(
        "SELECT task, lease, result, COUNT(CASE WHEN is_first AND ended_at <= %s THEN 1 END), "
        "COUNT(*), SUM(CASE WHEN ended_at < %s THEN ended_at ELSE %s END "
        "- CASE WHEN started_at > %s THEN started_at ELSE %s END) "
        "FROM maintenance_run WHERE ended_at > %s AND started_at < %s GROUP BY task, lease, result",
        *(until, until, until, since, since, since, until),
    )
    return [RunTotal(*row) for row in rows]


def successes(since: float, until: float) -> dict[str, Successes]:
    before = _select(
        f"SELECT name, (SELECT ended_at FROM maintenance_run WHERE task = t.name AND {_SUCCESS} "
        "AND ended_at <= %s ORDER BY ended_at DESC LIMIT 1) FROM maintenance_task t",
        since,
    )
    found = {task: Successes(moment) for task, moment in before}
    for task, *within in _select(
        "SELECT task, MIN(ended_at), MAX(ended_at), MAX(gap) FROM (SELECT task, ended_at, "
        "ended_at - LAG(ended_at) OVER (PARTITION BY task ORDER BY ended_at) AS gap "
        f"FROM maintenance_run WHERE {_SUCCESS} AND ended_at > %s AND ended_at <= %s) gaps "
        "GROUP BY task",
        *(since, until),
    ):
        found[task] = Successes(found.get(task, Successes()).before, *within)
    return found


def streaks(since: float, until: float) -> Iterator[StreakSummary]:
    """The ended streaks that touch the range, oldest first, a page at a time."""
    # "+ 0" keeps the planner from walking the primary key through all of history.
    ((next_id, last_id),) = _select(
        "SELECT MIN(id + 0), MAX(id + 0) FROM maintenance_paststreak "
        "WHERE ended_at > %s AND opened_at < %s",
        *(since, until),
    )
    for start in range(next_id, last_id + 1, _STREAKS_PER_QUERY) if last_id else ():
        page = _select(
            "SELECT task, longest_wait, max_wait, costs FROM maintenance_paststreak "
            "WHERE id >= %s AND id < %s AND ended_at > %s AND opened_at < %s ORDER BY id",
            *(start, start + _STREAKS_PER_QUERY, since, until),
        )
        # One parse for the page is several times faster than one for each row.
        costs = json.loads(f"[{','.join(row[3] for row in page)}]")
        for (task, wait, max_wait, _), cost in zip(page, costs, strict=True):
            yield StreakSummary(task, wait, max_wait, cost)


def actions(since: float, until: float) -> list[Row]:
    return _select(
        "SELECT done_at, actor, verb, scope, name, detail, reason FROM maintenance_action "
        "WHERE done_at > %s AND done_at <= %s ORDER BY done_at, id",
        *(since, until),
    )


def _select(sql: str, *params: float) -> list[Row]:
    # The project's connection, because ours times out sooner than a year's report may need.
    return database.main.run(lambda session: session.select(sql, *params), borrow=True)
