"""When a change in a task's severity is worth telling an operator."""

from enum import StrEnum
from typing import NamedTuple

#: A task that turns bad again after less than this is flapping.
RELAPSE_SECONDS = 2 * 3600
_SHORTEST_CALM = 10 * 60
_WARNING, _CRITICAL = 1, 2
_FIRST_RETRY, _LONGEST_RETRY = 5, 10 * 60


class Change(StrEnum):
    RAISED = "raised"
    WORSENED = "worsened"
    RECOVERED = "recovered"
    FORGOTTEN = "forgotten"


class Alarm(NamedTuple):
    """One task's incident. It is kept for a while after its end, to recognise a relapse."""

    told: frozenset[int] = frozenset()  # the severities announced; none once it is over
    raised_at: float = 0
    good_since: float | None = None
    calm_seconds: float = 0  # how long the task must stay good to count as recovered


def advance(alarm: Alarm, severity: int | None, now: float) -> tuple[Alarm, Change | None]:
    """`severity` is None for a task that has been forgotten.

    Bad news is never delayed. Flapping is damped by holding back the good news instead.
    """
    if severity is None:
        return (Alarm(), Change.FORGOTTEN) if alarm.told else (alarm, None)
    if not alarm.told:
        return (_raised(alarm, severity, now), Change.RAISED) if severity else (alarm, None)
    if severity:
        # Unknown and critical are each announced after the other, since either can hide the other.
        if severity in alarm.told or (severity == _WARNING and _CRITICAL in alarm.told):
            return alarm._replace(good_since=None), None
        return alarm._replace(told=alarm.told | {severity}, good_since=None), Change.WORSENED
    good_since = now if alarm.good_since is None else min(now, alarm.good_since)
    if now - good_since < alarm.calm_seconds:
        return alarm._replace(good_since=good_since), None
    return alarm._replace(told=frozenset(), good_since=good_since), Change.RECOVERED


def retry_delay(attempts: int) -> float:
    """Seconds until a delivery that has failed this many times is tried again."""
    return float(min(_FIRST_RETRY * 2 ** min(attempts - 1, 10), _LONGEST_RETRY))


def _raised(last: Alarm, severity: int, now: float) -> Alarm:
    calm = 0.0
    if last.good_since is not None and now - last.good_since < RELAPSE_SECONDS:
        # Each relapse at least doubles the calm, so any flapping goes quiet in a few rounds.
        calm = max(_SHORTEST_CALM, 2 * (now - last.good_since))
    return Alarm(frozenset({severity}), now, None, calm)
