"""Who held a lease over a stretch of time, who waited meanwhile, and who is expected to.

The database sums runs into a fixed number of buckets for a fixed number of tasks, so the size of
the answer does not depend on the number of runs. Each bucket keeps its exact first and last moment.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import Case, Count, F, Max, Min, Q, QuerySet, Sum, Value, When
from django.db.models.functions import Floor, Greatest, StrIndex

from maintenance import models
from maintenance.conf import config
from maintenance.rules.records import Pause, Result, Scope
from maintenance.rules.states import State

from .busy_time import busy_seconds
from .current import Status
from .history import records_begin

BUCKETS = 240
NAMED_TASKS = 12
#: The row of all tasks that have none of their own. No task can have this name.
OTHERS = ""
_MOST_STREAKS = 200
_MOST_PAUSES = 100
_FAILED = Q(result__in=[str(Result.FAILED), str(Result.LOST)])


class Held(NamedTuple):
    """One run, or several too close together to be told apart."""

    start: float
    end: float
    seconds: float  # of holding: less than `end - start` where there are gaps between its runs
    runs: int = 1
    failures: int = 0
    ongoing: bool = False


class Waited(NamedTuple):
    """One wait or streak, or several too close together to be told apart."""

    start: float
    end: float
    longest: float
    limit: float
    ongoing: bool = False

    @property
    def too_long(self) -> bool:
        return self.longest > self.limit


@dataclass(slots=True)
class Row:
    task: str
    holds: list[Held] = field(default_factory=list)
    waits: list[Waited] = field(default_factory=list)
    streaks: list[Waited] = field(default_factory=list)
    expected_holds: list[Held] = field(default_factory=list)
    expected_waits: list[Waited] = field(default_factory=list)
    runs: int = 0
    failures: int = 0
    held: float = 0
    longest_wait: float = 0
    #: The worst wait as a multiple of its `max_wait`.
    strain: float = 0

    def note_wait(self, seconds: float, limit: float) -> None:
        self.longest_wait = max(self.longest_wait, seconds)
        self.strain = max(self.strain, seconds / limit)


class Future(NamedTuple):
    """What a forecast expects on one lease."""

    end: float
    until: float  # how far the forecast got
    doubt: str  # why waits may be longer than this
    bars: list[tuple[str, Held | Waited]]  # each with its task


class Timeline(NamedTuple):
    start: float
    end: float
    rows: list[Row]  # those that waited too long first, `OTHERS` last
    unnamed: int  # how many tasks share the row `OTHERS`
    pauses: list[Pause]
    on_record: float  # seconds: less than its length on a site that is younger
    busy: float | None = None  # seconds in use, if shared holds make that less than the rows' sum
    future: Future | None = None  # it goes on from `end`


def read_timeline(status: Status, lease: str, length: float) -> Timeline:
    """The last `length` seconds of a lease, in five queries, and one more if it was shared."""
    assert status.now is not None
    start, bucket = status.now - length, length / BUCKETS
    limits = defaultdict[str, float](lambda: config().defaults.max_wait)
    limits.update((task.name, task.facts.spec.options.max_wait) for task in status.tasks)
    # A run that has ended since the status was read is still among its holders.
    runs = models.Run.objects.filter(lease=lease, ended_at__gt=start, ended_at__lte=status.now)

    rows = _Rows()
    _add_present(rows, status, lease, start, status.now)
    _add_past_streaks(rows, lease, start)
    shared = any(known.shared_holders for known in status.leases if known.name == lease)
    for task, count, failures, held, longest_wait, sharing in _totals(
        runs.values("task"), "task", start, sharing=Count("task", filter=Q(shared=True))
    ):
        row, shared = rows[task], shared or sharing > 0
        row.runs, row.failures, row.held = row.runs + count, failures, row.held + held
        row.note_wait(longest_wait or 0, limits[task])

    named = _worth_naming(list(rows.values()))
    rest = [row for task, row in rows.items() if task not in named]
    if rest:
        named[OTHERS] = _combined(rest)
        limits[OTHERS] = max(limits[row.task] for row in rest)
    _add_runs(named, runs, start, bucket, limits)
    for row in named.values():
        row.holds = list(_joined_holds(row.holds, bucket))
        row.waits = list(_joined_waits(row.waits, bucket))
    on_record = status.now - max(start, records_begin(status, status.now))
    pauses = _pauses(lease, start)
    busy = busy_seconds([lease], start, status.now).get(lease) if shared else None
    return Timeline(start, status.now, list(named.values()), len(rest), pauses, on_record, busy)


def continued(timeline: Timeline, future: Future) -> Timeline:
    """With what is expected added to its rows. If nothing is, it still ends at the present."""
    if not (future.bars or future.doubt or future.until < future.end):
        return timeline
    rows = {row.task: row for row in timeline.rows}
    unnamed = set()
    # Those that are to wait too long are the first to get a row of their own.
    for task, bar in sorted(future.bars, key=lambda b: not getattr(b[1], "too_long", False)):
        if task not in rows and len(rows) >= NAMED_TASKS:
            unnamed.add(task)
        name = OTHERS if task in unnamed else task
        row = rows.get(name) or rows.setdefault(name, Row(name))
        if isinstance(bar, Held):
            row.expected_holds.append(bar)
        else:
            row.expected_waits.append(bar)
    bucket = (timeline.end - timeline.start) / BUCKETS
    for row in rows.values():
        row.expected_holds = list(_joined_holds(row.expected_holds, bucket))
        row.expected_waits = list(_joined_waits(row.expected_waits, bucket))
    return timeline._replace(
        rows=list(rows.values()), unnamed=max(timeline.unnamed, len(unnamed)), future=future
    )


def last_used_at(lease: str) -> float | None:
    """When its latest run began. If it has had none, when its latest streak did."""
    runs = models.Run.objects.filter(lease=lease).values_list("started_at", flat=True)
    streaks = _streaks_on(lease).values_list("opened_at", flat=True)
    moment: float | None = (
        runs.order_by("-ended_at").first() or streaks.order_by("-ended_at").first()
    )
    return moment


def _streaks_on(lease: str) -> QuerySet[models.PastStreak]:
    found = StrIndex("lease_set", Value(json.dumps(lease)))
    return models.PastStreak.objects.alias(found=found).filter(found__gt=0)


class _Rows(dict[str, Row]):
    def __missing__(self, task: str) -> Row:
        return self.setdefault(task, Row(task))


def _add_present(rows: _Rows, status: Status, lease: str, start: float, now: float) -> None:
    for task in status.tasks:
        for call in task.facts.holds:
            if lease in call.leases:
                row, began = rows[task.name], call.hold.started_at
                end = min(now, call.hold.held_until)
                held = max(0, end - max(start, began))
                if end > start:
                    row.holds.append(Held(max(start, began), end, held, ongoing=end == now))
                    row.runs, row.held = row.runs + 1, row.held + held
                if call.wait and began > start:
                    waited = began - call.wait.waiting_since
                    row.waits.append(
                        Waited(call.wait.waiting_since, began, waited, call.options.max_wait)
                    )
                    row.note_wait(waited, call.options.max_wait)
        for state, seconds, limit, lease_set, *_ in task.findings:
            if state in (State.WAITING, State.PAUSED) and lease in lease_set and seconds and limit:
                rows[task.name].waits.append(Waited(now - seconds, now, seconds, limit, True))
                rows[task.name].note_wait(seconds, limit)
        if (streak := task.facts.streak) and lease in streak.lease_set:
            row = rows[task.name]
            longest = max(streak.longest_wait, row.longest_wait)
            row.streaks.append(Waited(streak.opened_at, now, longest, streak.max_wait, True))


def _add_past_streaks(rows: _Rows, lease: str, start: float) -> None:
    """Add the longest past streaks, which also show the waits that ended without a run."""
    streaks = (
        _streaks_on(lease)
        .filter(ended_at__gt=start)
        .order_by(F("opened_at") - F("ended_at"))
        .values_list("task", "lease_set", "opened_at", "ended_at", "longest_wait", "max_wait")
    )
    for task, lease_set, opened_at, ended_at, longest, limit in streaks[:_MOST_STREAKS]:
        if lease in json.loads(lease_set):
            rows[task].streaks.append(Waited(opened_at, ended_at, longest, limit))
            rows[task].note_wait(longest, limit)


def _totals(groups: QuerySet[Any, Any], key: str, start: float, **more: Any) -> Iterable[Any]:
    columns = {
        "runs": Count("*"),
        "failures": Count("task", filter=_FAILED),
        "held": Sum(F("ended_at") - Greatest("started_at", start)),
        "longest_wait": Max(F("started_at") - F("waiting_since"), filter=Q(started_at__gt=start)),
        **more,
    }
    return list(groups.annotate(**columns).values_list(key, *columns))


def _worth_naming(rows: list[Row]) -> dict[str, Row]:
    """Half the rows go to the worst waits, and the rest to those who held longest."""
    by_wait = sorted(rows, key=lambda row: (-row.strain, row.task))
    by_hold = sorted(rows, key=lambda row: (-row.held, -row.strain, row.task))
    waiters = [row for row in by_wait[: NAMED_TASKS // 2] if row.strain]
    chosen = list({row.task: row for row in (*waiters, *by_hold)}.values())[:NAMED_TASKS]
    chosen.sort(key=lambda row: (-max(1, row.strain), row.task))
    return {row.task: row for row in chosen}


def _combined(rows: list[Row]) -> Row:
    return Row(
        OTHERS,
        holds=[held for row in rows for held in row.holds],
        waits=[waited for row in rows for waited in row.waits],
        runs=sum(row.runs for row in rows),
        failures=sum(row.failures for row in rows),
        held=sum(row.held for row in rows),
        longest_wait=max(row.longest_wait for row in rows),
        strain=max(row.strain for row in rows),
    )


def _add_runs(
    rows: dict[str, Row],
    runs: QuerySet[models.Run],
    start: float,
    bucket: float,
    limits: dict[str, float],
) -> None:
    tasks = list(rows)
    named = [When(task=task, then=number) for number, task in enumerate(tasks) if task != OTHERS]
    groups = runs.values(
        row=Case(*named, default=len(named)), bucket=Floor((F("started_at") - start) / bucket)
    )
    edges = {
        "began": Min("started_at"),
        "ended": Max("ended_at"),
        "since": Min("waiting_since"),
        "until": Max("started_at", filter=Q(waiting_since__isnull=False)),
    }
    for number, count, failures, held, longest, began, ended, since, until in _totals(
        groups, "row", start, **edges
    ):
        if number < len(tasks):  # else its run was committed between the two queries
            row = rows[tasks[number]]
            row.holds.append(Held(max(start, began), ended, held, count, failures))
            # An acceptable wait too short to see would be drawn far wider than it was.
            if (longest or 0) > min(bucket / 4, limits[row.task]):
                row.waits.append(Waited(since, until, longest, limits[row.task]))


def _joined_holds(holds: list[Held], bucket: float) -> Iterator[Held]:
    """Overlapping holds become one, and so do neighbouring buckets that are about as busy."""

    def too_fine(held: Held) -> bool:
        return held.runs > 1 or held.seconds < bucket / 2

    last = None
    for held in sorted(holds):
        if last is None:
            last = held
        elif (
            held.start - last.end < (bucket if too_fine(held) and too_fine(last) else 0)
            and busy_quarters(held, bucket) == busy_quarters(last, bucket)
            and bool(held.failures) == bool(last.failures)
        ):
            last = Held(
                last.start,
                max(last.end, held.end),
                last.seconds + held.seconds,
                last.runs + held.runs,
                last.failures + held.failures,
                last.ongoing or held.ongoing,
            )
        else:
            yield last
            last = held
    if last:
        yield last


def busy_quarters(held: Held, least_length: float = 0) -> int:
    """From 1 to 4: how much of its length the lease was really held."""
    length = max(held.end - held.start, least_length)
    # A run's length is negative if the database's clock was set back during it.
    return 1 + int(4 * held.seconds / length) if 0 <= held.seconds < length else 4


def _joined_waits(waits: list[Waited], bucket: float) -> Iterator[Waited]:
    """A wait past its limit is joined only to one that it overlaps."""
    last = None
    for waited in sorted(waits):
        if last is None:
            last = waited
        elif waited.too_long == last.too_long and waited.start - last.end < (
            0 if waited.too_long else bucket / 2
        ):
            last = last._replace(
                end=max(last.end, waited.end),
                longest=max(last.longest, waited.longest),
                limit=max(last, waited, key=lambda wait: wait.longest).limit,
                ongoing=last.ongoing or waited.ongoing,
            )
        else:
            yield last
            last = waited
    if last:
        yield last


def _pauses(lease: str, start: float) -> list[Pause]:
    pauses = models.Pause.objects.filter(
        Q(scope=str(Scope.ALL)) | Q(scope=str(Scope.LEASE), name=lease), ends_at__gt=start
    )
    rows = pauses.order_by("-ends_at").values_list(*Pause._fields)
    return [Pause._make(row) for row in rows[:_MOST_PAUSES]]
