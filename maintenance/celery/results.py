"""The Celery states that a call gets without running. None of them replaces a final state."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, TaskRevokedError
from django.core.exceptions import FieldDoesNotExist

from maintenance.conf import config
from maintenance.outcomes import DeferralOutcome
from maintenance.runtime.hold import Hold

from .internals import result_meta

#: The failure of a run that stores the state itself, and raises `Ignore` to keep it.
STORED_FAILURE = "marked itself as failed"


def is_kept(task: Any, request: Mapping[str, Any]) -> bool:
    """Whether Celery stores the states of this call. `task` may be an app, for an unknown task."""
    ignored = request.get("ignore_result")
    if ignored is None:
        ignored = getattr(task, "ignore_result", False)
    return not (ignored or isinstance(task.backend, DisabledBackend))


def takes_deferred_state(backend: Any) -> bool:
    """A result model that lists its states, as Nautobot's does, breaks on any other."""
    state = config().deferred_state
    try:
        choices = backend.TaskModel._meta.get_field("status").flatchoices
    except (AttributeError, FieldDoesNotExist):
        choices = ()
    return state is not None and (not choices or state in dict(choices))


def mark_deferred(backend: Any, request: Context, outcome: DeferralOutcome) -> None:
    """A process that stalls in here may resume after the call has run, so the write is conditional.

    Celery has no such write. On other backends than these, a look just before has to do.
    """
    kind = f"{type(backend).__module__}.{type(backend).__name__}"
    if kind in ("celery.backends.redis.RedisBackend", "celery.backends.redis.SentinelBackend"):
        _defer_in_redis(backend, request, outcome)
    elif kind == "django_celery_results.backends.database.DatabaseBackend":
        _defer_in_django(backend, request, outcome)
    elif not _is_final(backend, request):
        backend.store_result(
            request.id, outcome.as_dict(), config().deferred_state, request=request
        )


def mark_dropped(task: Any, request: Context, why: str) -> None:
    """REVOKED, with the cause. What follows it in a chain or chord ends too, instead of hanging."""
    backend, kept = task.backend, is_kept(task, vars(request))
    if not (kept and _is_final(backend, request)):
        backend.mark_as_failure(
            request.id,
            TaskRevokedError(why),
            request=request,
            store_result=kept,
            call_errbacks=False,
            state=states.REVOKED,
        )


def note_stored_failure(task: Any, hold: Hold, error: BaseException | None) -> None:
    """A body that has raised `Ignore` may have stored FAILURE through the backend itself."""
    if isinstance(error, Ignore) and not hold._stored_failure and is_kept(task, vars(task.request)):
        with suppress(Exception):  # without the backend, an Ignore is just that
            if _state(task.backend, task.request.id) == states.FAILURE:
                hold._stored_failure = STORED_FAILURE


def is_revoked(backend: Any, task_id: str) -> bool:
    return _state(backend, task_id) == states.REVOKED


def _defer_in_redis(backend: Any, request: Context, outcome: DeferralOutcome) -> None:
    key = backend.get_key_for_task(request.id)

    def write(pipeline: Any) -> None:
        stored = pipeline.get(key)
        if not (stored and backend.decode(stored)["status"] in states.READY_STATES):
            meta = result_meta(backend, outcome.as_dict(), str(config().deferred_state), request)
            value = backend.encode(meta)
            pipeline.multi()
            pipeline.set(key, value, ex=backend.expires or None)

    backend.client.transaction(write, key)


def _defer_in_django(backend: Any, request: Context, outcome: DeferralOutcome) -> None:
    content_type, encoding, result = backend.encode_content(outcome.as_dict())
    values = {
        "status": config().deferred_state,
        "result": result,
        "content_type": content_type,
        "content_encoding": encoding,
        "task_name": outcome.task_name,
    }
    rows = backend.TaskModel._default_manager
    if not rows.get_or_create(task_id=request.id, defaults=values)[1]:
        rows.filter(task_id=request.id).exclude(status__in=states.READY_STATES).update(**values)


def _is_final(backend: Any, request: Context) -> bool:
    return _state(backend, request.id) in states.READY_STATES


def _state(backend: Any, task_id: str | None) -> str | None:
    # The RPC backend is not persistent: only the caller can read what it holds.
    return backend.get_state(task_id) if backend.persistent else None
