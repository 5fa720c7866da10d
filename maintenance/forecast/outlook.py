"""What a simulation says of each job: its worst wait, and who is to blame for that."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from itertools import accumulate
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.queue import width
from maintenance.rules.records import Reason
from maintenance.rules.stages import Stage
from maintenance.rules.states import counted_wait
from maintenance.rules.window import window_from

from .scenario import Pace, Scenario, job_label, largest
from .simulation import Played
from .spells import Turn


class Verdict(StrEnum):
    """Worst first."""

    STARVES = "starves"
    NO_HISTORY = "no-history"
    UNSURE = "unsure"
    OK = "ok"


class JobOutlook(NamedTuple):
    call: Call  # any of the job's
    verdict: Verdict
    usual_hold: float | None
    worst_wait: float  # as far as it counts towards starvation
    waits_from: float | None  # when that wait begins
    at_least: bool  # it may well be longer
    blame: dict[str, float]  # the seconds of that wait that each job or reason is to cost


def outlooks(parts: list[Played]) -> list[JobOutlook]:
    """Worst first."""
    ranks = list(Verdict)

    def order(job: JobOutlook) -> tuple[int, float, str]:
        strain = job.worst_wait / job.call.options.max_wait
        return ranks.index(job.verdict), -strain, job_label(job.call)

    return sorted((outlook for part in parts for outlook in _of_part(part)), key=order)


def counted(turn: Turn, scenario: Scenario) -> float:
    """The wait before a turn, by the measure that makes a job `starved`."""
    if turn.waiting_since is None:
        return 0
    call = turn.call
    paused = [pause for pause in scenario.pauses if pause.covers(call.task, call.leases)]
    return counted_wait(turn.waiting_since, turn.start, window_from(call.options.window), paused)


def _of_part(part: Played) -> Iterator[JobOutlook]:
    scenario = part.scenario
    ticks = (series.tick for series in scenario.series if series.first_at < scenario.end)
    calls = {call.job.id: call for call in (*scenario.calls, *ticks)}
    worst: dict[str, tuple[float, Turn]] = {}
    for turn in part.turns:
        if turn.waiting_since is not None:
            job, seconds = turn.call.job.id, counted(turn, scenario)
            # Of waits that differ only by rounding, the first is the one to know about.
            if seconds > (worst[job][0] if job in worst else 0) + 1e-3:
                worst[job] = seconds, turn
    holders = _Holders(part.turns if worst else [])
    parked = defaultdict[str, int](int)
    for call in scenario.calls:
        parked[call.job.id] += call.in_streak
    for job, call in calls.items():
        pace = scenario.paces.get(job)
        seconds, wait = worst.get(job, (0, None))
        blame = holders.blame(wait, seconds, scenario) if wait else {}
        if pace and (job in scenario.unread or part.until < scenario.end):
            draining = _draining(call, parked[job] + scenario.unread.get(job, 0), pace, scenario)
            if draining > seconds:
                seconds, blame = draining, {job_label(call): draining}
        if seconds > call.options.max_wait:
            verdict = Verdict.STARVES
        elif not pace:
            verdict = Verdict.NO_HISTORY
        else:
            verdict = Verdict.OK if part.is_sure else Verdict.UNSURE
        at_least = not part.is_sure or bool(wait and not wait.started)
        since = wait and wait.waiting_since
        yield JobOutlook(call, verdict, pace and pace.work, seconds, since, at_least, blame)


def _draining(call: Call, count: int, pace: Pace, scenario: Scenario) -> float:
    """However little of a job's backlog was played, its last call waits for all the others."""
    rates = filter(None, map(scenario.rates, call.leases))
    seconds = [(count - 1) // rate.starts * rate.seconds for rate in rates]
    if call.plain_leases:
        seconds.append((count - 1) // width(call, scenario.slots) * pace.work)
    return min(max(seconds, default=0), scenario.end - scenario.now)


class _Holders:
    """Finds who holds a lease within a stretch of time."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = defaultdict[str, list[Turn]](list)
        for turn in sorted(turns, key=lambda turn: turn.start):
            for lease in turn.call.leases if turn.end > turn.start else ():
                self._turns[lease].append(turn)
        self._latest_ends = {
            lease: list(accumulate((turn.end for turn in own), max))
            for lease, own in self._turns.items()
        }

    def blame(self, wait: Turn, seconds: float, scenario: Scenario) -> dict[str, float]:
        """For the part of the wait that is still to come."""
        call, since = wait.call, max(wait.waiting_since or 0, scenario.now)
        if call.stage == Stage.RESTORED:
            return {Reason.RESTORED: wait.start - since}
        overlapping = {}
        for lease in call.leases:
            turns = self._turns[lease]
            for position in range(
                bisect_right(self._latest_ends.get(lease, ()), since), len(turns)
            ):
                if (turn := turns[position]).start >= wait.start:
                    break
                if call.excludes(turn.call):
                    overlapping[id(turn)] = turn
        costs = defaultdict[str, float](float)
        for turn in overlapping.values():
            overlap = min(turn.end, wait.start) - max(turn.start, since)
            costs[job_label(turn.call)] += max(0, overlap)
        if any(map(scenario.rates, call.leases)):
            unheld = min(seconds, wait.start - since) - sum(costs.values())
            costs[Reason.RATE_LIMITED] = max(0, round(unheld, 3))
        return largest(costs)
