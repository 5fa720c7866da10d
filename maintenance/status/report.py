"""The streak report: how long each task waited over a range of time, and for whom."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple

from maintenance.conf import config
from maintenance.rules.calls import Call
from maintenance.rules.records import Result
from maintenance.rules.states import Facts, waits_of
from maintenance.values import iso

from . import history
from .busy_time import busy_seconds
from .current import Status
from .history import StreakSummary
from .run_totals import LeaseTotal, OtherEndings, Successes, read_run_totals

_TOP_BLOCKERS = 3
_FAILURES = (Result.FAILED, Result.LOST)


class TaskFigures(NamedTuple):
    """Durations are seconds. A streak's wait is the longest that any of its work waited."""

    task: str
    streaks: int
    open_streak: bool
    median_wait: float | None
    p95_wait: float | None
    worst_wait: float | None
    max_wait: float | None
    over_max_wait: int  # streaks, each against the limit it had at the time
    longest_gap: float | None  # without a success
    runs: int
    successes: int
    failures: int  # lost runs too
    top_blockers: dict[str, float]
    ticks_replaced: int  # by the next tick
    ticks_dropped: int  # for any other reason


class JobFigures(NamedTuple):
    task: str
    job: str
    failures: int
    last_failure_at: float


class LeaseFigures(NamedTuple):
    lease: str
    slots: int
    holds: int
    held_for: float
    utilisation: float  # 1 if every slot was held throughout


class ActionRecord(NamedTuple):
    at: float
    actor: str
    action: str
    scope: str
    name: str
    detail: str
    reason: str


@dataclass(frozen=True, slots=True)
class Report:
    since: float
    until: float
    tasks: list[TaskFigures]  # worst wait against `max_wait` first
    jobs: list[JobFigures]  # those with failures, most first
    leases: list[LeaseFigures]  # busiest first
    actions: list[ActionRecord]  # oldest first

    def as_json(self) -> dict[str, Any]:
        return {
            "since": iso(self.since),
            "until": iso(self.until),
            "tasks": [_json(row._asdict()) for row in self.tasks],
            "jobs": [
                {**job._asdict(), "last_failure_at": iso(job.last_failure_at)} for job in self.jobs
            ],
            "leases": [_json(row._asdict()) for row in self.leases],
            "actions": [{**a._asdict(), "at": iso(a.at)} for a in self.actions],
        }


@dataclass(slots=True)
class _Tally:
    """One task's figures so far."""

    waits: list[float] = field(default_factory=list)
    max_wait: float | None = None
    over_max_wait: int = 0
    costs: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    results: Counter[str] = field(default_factory=Counter)
    ticks: Counter[bool] = field(default_factory=Counter)  # by whether they were replaced


def compile_report(status: Status, since: float, until: float) -> Report:
    """`status` supplies what has not reached history yet: open streaks and present holds."""
    now = status.now or until
    facts = {task.name: task.facts for task in status.tasks}
    tallies = defaultdict(_Tally, {name: _Tally() for name in facts})
    open_streaks = {streak.task: streak for streak in _open_streaks(status, now, until)}
    for streaks in (history.streaks(since, until, now), open_streaks.values()):
        for task, wait, max_wait, costs in streaks:
            tally = tallies[task]
            tally.waits.append(wait)
            tally.max_wait = max_wait
            tally.over_max_wait += wait > max_wait
            for blocker, seconds in costs.items():
                tally.costs[blocker] += seconds

    totals = read_run_totals(since, until, now)
    for task, successes in totals.successes.items():
        if successes.runs:
            tallies[task].results[Result.SUCCEEDED] = successes.runs
    for others in totals.others.values():
        tallies[others.task].results[others.result] += others.runs
    for task, replaced, count in history.dropped_ticks(since, until):
        tallies[task].ticks[replaced] += count
    tasks = [
        _task_figures(
            name,
            tally,
            facts.get(name),
            name in open_streaks,
            _longest_gap(totals.successes[name], facts.get(name), since, until, now),
        )
        for name, tally in tallies.items()
    ]
    on_record = until - max(since, history.records_begin(status, now))
    held = [*totals.leases.values(), *_present_holds(status, since, until)]
    busy = busy_seconds({total.lease for total in held if total.shared}, since, min(until, now))
    leases = _lease_figures(held, busy, on_record)
    actions = [ActionRecord(*row) for row in history.actions(since, until)]
    jobs = _job_figures(facts, totals.others.values())
    return Report(since, until, sorted(tasks, key=_worst_first), jobs, leases, actions)


def _job_figures(facts: dict[str, Facts], endings: Iterable[OtherEndings]) -> list[JobFigures]:
    jobs: dict[tuple[str, str], JobFigures] = {}
    for task, name, lease, result, failures, last in endings:
        if result not in _FAILURES:
            continue
        job = name or ("" if task in facts and facts[task].spec.fixed else lease)
        known = jobs.get((task, job), JobFigures(task, job, 0, last))
        last_at = max(last, known.last_failure_at)
        jobs[task, job] = JobFigures(task, job, known.failures + failures, last_at)
    return sorted(jobs.values(), key=lambda row: (-row.failures, row.task, row.job))


def _open_streaks(status: Status, now: float, until: float) -> Iterator[StreakSummary]:
    for task in status.tasks:
        if (streak := task.facts.streak) and streak.opened_at < until:
            present = max((now - wait.since for wait in waits_of(task.facts)), default=0)
            wait = max(streak.longest_wait, present)
            yield StreakSummary(task.name, wait, streak.max_wait, streak.costs_at(now))


def _present_holds(status: Status, since: float, until: float) -> Iterator[LeaseTotal]:
    def seconds_in_range(holder: Call) -> float:
        return min(until, holder.hold.held_until) - max(since, holder.hold.started_at)

    for lease in status.leases:
        for holder in lease.holders:
            if (seconds := seconds_in_range(holder)) > 0:
                yield LeaseTotal(lease.name, 1, seconds, lease.name in holder.shared)


def _longest_gap(
    successes: Successes, facts: Facts | None, since: float, until: float, now: float
) -> float | None:
    """A gap runs from a success, even one before the range, to the next or the range's end."""
    start = successes.before
    if facts and start is None:
        if facts.last_success_at and facts.last_success_at <= since:  # pruned from history
            start = facts.last_success_at
        elif facts.first_seen_at:
            start = max(facts.first_seen_at, since, now - config().keep_history)
    gaps = [successes.longest_gap]
    if start is not None:
        gaps.append((successes.first or until) - start)
    if facts and successes.last:  # a task that was forgotten owes no further success
        gaps.append(until - successes.last)
    return max((gap for gap in gaps if gap is not None and gap >= 0), default=None)


def _task_figures(
    name: str, tally: _Tally, facts: Facts | None, is_open: bool, longest_gap: float | None
) -> TaskFigures:
    waits, results = sorted(tally.waits), tally.results
    return TaskFigures(
        task=name,
        streaks=len(waits),
        open_streak=is_open,
        median_wait=statistics.median(waits) if waits else None,
        p95_wait=waits[ceil(len(waits) * 95 / 100) - 1] if waits else None,
        worst_wait=waits[-1] if waits else None,
        max_wait=facts.spec.options.max_wait if facts else tally.max_wait,
        over_max_wait=tally.over_max_wait,
        longest_gap=longest_gap,
        runs=results.total(),
        successes=results[Result.SUCCEEDED],
        failures=sum(results[result] for result in _FAILURES),
        top_blockers=dict((+Counter(tally.costs)).most_common(_TOP_BLOCKERS)),
        ticks_replaced=tally.ticks[True],
        ticks_dropped=tally.ticks[False],
    )


def _lease_figures(
    totals: list[LeaseTotal], busy: dict[str, float], length: float
) -> list[LeaseFigures]:
    """`busy` has the leases with shared holds."""
    holds, held_for = Counter[str](), defaultdict[str, float](float)
    for total in totals:
        if total.lease:  # a run within another's hold took none
            holds[total.lease] += total.holds
            held_for[total.lease] += total.seconds
    rows = [
        LeaseFigures(
            lease,
            slots,
            holds[lease],
            seconds,
            busy.get(lease, seconds / slots) / max(length, 1e-6),
        )
        for lease, seconds in held_for.items()
        for slots in [config().slots_of(lease)]
    ]
    return sorted(rows, key=lambda row: (-row.utilisation, row.lease))


def _worst_first(row: TaskFigures) -> tuple[float, int, str]:
    return -(row.worst_wait or 0) / (row.max_wait or 1), -row.failures, row.task


def _json(values: dict[str, Any]) -> dict[str, Any]:
    """Rounded, and without what does not apply."""
    return {
        name: _json(v) if isinstance(v, dict) else round(v, 4) if isinstance(v, float) else v
        for name, v in values.items()
        if v is not None
    }
