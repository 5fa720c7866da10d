"""Streaks last as long as the waiting that the witness saw, and no longer."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise
from math import inf

from tests.chaos.evidence import grouped
from tests.chaos.workload import TICKS

#: Announced times are rounded to microseconds.
_ROUNDING = 1e-5


class _Spans:
    """Answers how far the spans that had begun by some moment reach."""

    def __init__(self, spans):
        spans = sorted(spans)
        self._starts = [start for start, _ in spans]
        self._reach = [-inf, *accumulate((end for _, end in spans), max)]

    def reach(self, moment):
        return self._reach[bisect_right(self._starts, moment)]


def bounds(evidence, verdict):
    """A task has one streak at a time, and one that ends in success does so in a real success."""
    for task, streaks in _by_task(evidence.streaks).items():
        for earlier, later in pairwise(streaks):
            if later.opened_at < earlier.ended_at:
                verdict.violation("streaks", f"{earlier} overlaps {later}")
        releases = _Spans((run.ended_at, run.over_at + 1) for run in _successes(evidence, task))
        for streak in streaks:
            if streak.how == "succeeded" and releases.reach(streak.ended_at) < streak.ended_at:
                verdict.violation("streaks", f"no run had just succeeded at the end of {streak}")


def waits(evidence, verdict):
    """One unbroken streak spans each wait, whatever else of that task ran meanwhile."""
    streaks = _by_task(evidence.streaks)
    for task, spans in _waits(evidence).items():
        covered = _Spans((streak.opened_at, streak.ended_at) for streak in streaks[task])
        for start, end in spans:
            if covered.reach(start) < end:
                verdict.violation("streaks", f"no streak of {task} spans a wait {start} to {end}")


def announcements(evidence, verdict):
    """Each announced deferral is counted once, and dates the streak from the right moment."""
    all_waits, streaks = _waits(evidence), _by_task(evidence.streaks)
    for task, entries in grouped(evidence.events["deferred"], lambda entry: entry["of"]).items():
        openings = [streak.opened_at for streak in streaks[task]]
        waiting, counted = _Spans(all_waits[task]), set()
        for entry in entries:
            position = bisect_right(openings, entry["latest"] + _ROUNDING) - 1
            streak = streaks[task][position] if position >= 0 else None
            if not streak or entry["count"] > streak.count or (streak, entry["count"]) in counted:
                verdict.violation("streaks", f"{entry} is not counted in {streak}")
            counted.add((streak, entry["count"]))
            if waiting.reach(entry["since"] - _ROUNDING) > entry["latest"] + _ROUNDING:
                verdict.violation("streaks", f"{entry} hides an older wait")
        # Ticks pass their wait on to each other, and an expired call's wait outlasts the call.
        if task not in (*TICKS, "perishable", "archive"):
            _check_renewal(evidence, verdict, task, entries)


def _check_renewal(evidence, verdict, task, entries):
    """A streak dates from before a success only if some call from back then was still around."""
    recorded = [run for run in _successes(evidence, task) if _on_record(evidence, run)]
    successes = _Spans((run.over_at + 1, run.ended_at) for run in recorded)
    stays = _Spans(
        (visits[0].arrived_at, max(visit.over_at for visit in visits))
        for visits in evidence.visits_of.values()
        if visits and visits[0].task == task
    )
    for entry in entries:
        succeeded_at = successes.reach(entry["latest"])
        if entry["since"] < succeeded_at > stays.reach(entry["since"]):
            verdict.violation("streaks", f"{entry} ignores the success at {succeeded_at}")


def _on_record(evidence, run):
    hold = evidence.hold_of(run)
    return hold and hold.result == "succeeded"


def _successes(evidence, task):
    return [run for run in evidence.runs if run.task == task and run.how == "returned"]


def _waits(evidence):
    """By task: from each parking to that call's next hold."""
    spans = defaultdict(list)
    # A tick is in no streak while its schedule is off.
    suspended = {parking.attempt for parking in evidence.parkings if parking.stage == "suspended"}
    for parking in (each for each in evidence.parkings if each.attempt not in suspended):
        later = (h.started_at for h in evidence.holds_of[parking.attempt])
        end = next((moment for moment in later if moment > parking.at), None)
        if end and any(parking.at < drop.at < end for drop in evidence.drops_of[parking.attempt]):
            continue
        # A tick behind its twin opens no streak, nor does a rerun that gets its lease at once.
        if end and parking.stage not in ("standby", "granted"):
            spans[parking.task].append((parking.at, end))
    return spans


def _by_task(streaks):
    return grouped(streaks, lambda streak: streak.task)
