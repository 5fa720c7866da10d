"""Reads a range of history for the report. Its runs are in `run_totals`."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db.models import Count, F, Max, Min

from maintenance.conf import config
from maintenance.models import Action, DroppedTick, PastStreak, Run

from .current import Status

_STREAKS_PER_QUERY = 20_000


class StreakSummary(NamedTuple):
    task: str
    wait: float
    max_wait: float
    costs: dict[str, float]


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


def streaks(since: float, until: float, now: float) -> Iterator[StreakSummary]:
    """The streaks that touch the range and had ended by `now`, oldest first, a page at a time."""
    touching = PastStreak.objects.filter(ended_at__gt=since, ended_at__lte=now, opened_at__lt=until)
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
