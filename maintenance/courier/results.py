"""The Celery states that a call gets without running. None of them replaces a final state."""

from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskRevokedError

from maintenance.outcomes import DeferralOutcome

DEFERRED = "DEFERRED"


def is_kept(backend: Any, *, ignore_result: bool) -> bool:
    return not (ignore_result or isinstance(backend, DisabledBackend))


def mark_deferred(backend: Any, request: Context, outcome: DeferralOutcome) -> None:
    if not _is_final(backend, request):
        backend.store_result(request.id, outcome.as_dict(), DEFERRED, request=request)


def mark_dropped(backend: Any, request: Context, why: str, *, ignore_result: bool) -> None:
    """REVOKED, with the cause. What follows it in a chain or chord ends too, instead of hanging."""
    kept = is_kept(backend, ignore_result=ignore_result)
    if not (kept and _is_final(backend, request)):
        backend.mark_as_failure(
            request.id,
            TaskRevokedError(why),
            request=request,
            store_result=kept,
            call_errbacks=False,
            state=states.REVOKED,
        )


def is_revoked(backend: Any, request: Context) -> bool:
    return _state(backend, request) == states.REVOKED


def _is_final(backend: Any, request: Context) -> bool:
    return _state(backend, request) in states.READY_STATES


def _state(backend: Any, request: Context) -> str | None:
    # The RPC backend is not persistent: only the caller can read what it holds.
    return backend.get_state(request.id) if backend.persistent else None
