"""When a change in a job's state is worth telling an operator."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from .states import CRITICAL, RANK, WARNINGS, State

#: A job that turns bad again after less than this is flapping.
RELAPSE_SECONDS = 2 * 3600
_SHORTEST_CALM = 10 * 60
_FIRST_RETRY, _LONGEST_RETRY = 5, 10 * 60


class Change(StrEnum):
    RAISED = "raised"
    WORSENED = "worsened"
    RECOVERED = "recovered"
    FORGOTTEN = "forgotten"


class Alarm(NamedTuple):
    """One job's incident. It is kept for a while after its end, to recognise a relapse."""

    told: frozenset[State] = frozenset()  # the states announced; none once it is over
    raised_at: float = 0
    good_since: float | None = None
    calm_seconds: float = 0  # how long the job must stay good to count as recovered
    cleared: bool = False  # its record was cleared, so a good state is no recovery


class Step(NamedTuple):
    """An alarm after one look at its job, and what to announce, if anything."""

    alarm: Alarm
    change: Change | None = None
    state: State = State.OK  # the one to announce


def advance(alarm: Alarm, state: State | None, now: float, *, failed: bool = False) -> Step:
    """`state` is a bad state, OK for any good one, or None if the task has been forgotten.

    `failed` says that a call has failed for good since the last look, whatever followed.
    Bad news is never delayed. Flapping is damped by holding back the good news instead.
    """
    bad = [found for found in (state, failed and State.FAILING) if found and found != State.OK]
    # A failure for good outranks a warning.
    bad.sort(key=RANK.__getitem__)
    if state is None or (alarm.cleared and not bad):
        return Step(Alarm(), Change.FORGOTTEN if alarm.told else None)
    if alarm.cleared:
        alarm = alarm._replace(told=alarm.told - {State.FAILING, State.OVERDUE}, cleared=False)
    if bad and not alarm.told:
        return Step(_raised(alarm, bad, now), Change.RAISED, bad[0])
    if bad:
        known = alarm.told | WARNINGS if alarm.told & CRITICAL else alarm.told
        news = [found for found in bad if found not in known]
        alarm = alarm._replace(told=alarm.told.union(news), good_since=None)
        return Step(alarm, Change.WORSENED, news[0]) if news else Step(alarm)
    if not alarm.told:
        return Step(alarm)
    good_since = now if alarm.good_since is None else min(now, alarm.good_since)
    if now - good_since < alarm.calm_seconds:
        return Step(alarm._replace(good_since=good_since))
    return Step(alarm._replace(told=frozenset(), good_since=good_since), Change.RECOVERED)


def retry_delay(attempts: int) -> float:
    """Seconds until a delivery that has failed this many times is tried again."""
    return float(min(_FIRST_RETRY * 2 ** min(attempts - 1, 10), _LONGEST_RETRY))


def _raised(last: Alarm, states: Sequence[State], now: float) -> Alarm:
    calm = 0.0
    if last.good_since is not None and now - last.good_since < RELAPSE_SECONDS:
        # Each relapse at least doubles the calm, so any flapping goes quiet in a few rounds.
        calm = max(_SHORTEST_CALM, 2 * (now - last.good_since))
    return Alarm(frozenset(states), now, None, calm)
