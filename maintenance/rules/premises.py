"""Fingerprints of what a confirmation page showed, to detect a stale confirmation.

Each is worked out twice: for the page, and again inside the action's own transaction.
"""

from collections.abc import Iterable

from .calls import Call
from .digests import digest
from .records import JobState, Pause
from .stages import Stage


def of_pauses(pauses: Iterable[Pause], scope: str, name: str) -> str:
    """A program's pause is prolonged all the time, so a pause is known by its start."""
    own = (pause for pause in pauses if pause.is_of(scope, name))
    return digest(sorted((pause.starts_at, pause.token) for pause in own))


def of_call(call: Call) -> str:
    """A call that takes turns stays the same, or nobody would be quick enough to stop it."""
    return digest(call.id, has_begun(call))


def has_begun(call: Call) -> bool:
    return call.stage == Stage.RUNNING or call.yielded


def of_alarms(states: Iterable[JobState], late: Iterable[str], *, failures_only: bool) -> str:
    """The same failure again is no change, or a job that fails often could not be cleared."""
    marks = (
        (state.job.id, str(state.failure), bool(state.refused_since) and not failures_only)
        for state in states
    )
    return digest(sorted(mark for mark in marks if any(mark[1:])), sorted(late))
