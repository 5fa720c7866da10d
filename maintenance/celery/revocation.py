"""Ends a call that will never run, as plain Celery ends a revoked one."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from celery import Celery, signals
from celery.app.task import Context

from maintenance.background import BackgroundCall
from maintenance.rules.records import EXPIRED

from . import results
from .messages import Message, payload_of

logger = logging.getLogger("maintenance")

#: How long a decision's caller waits for the handlers of `task_revoked`.
_HANDLER_SECONDS = 5
#: And for a chord's errbacks. This is long, because giving up means storing the state again.
_ERRBACK_SECONDS = 600


class Revocation(NamedTuple):
    app: Celery
    request: Context
    cause: str
    announced_by: str

    @classmethod
    def of(
        cls, app: Celery, task: str, task_id: str, message: Message | None, cause: str
    ) -> "Revocation":
        """Without a message that can be read, only the call's id is known."""
        values = {
            "id": task_id,
            "correlation_id": task_id,
            **_request_of(app, message),
            "task": task,
        }
        return cls(app, Context(values), cause, message.announced_by if message else "")

    @property
    def task(self) -> Any:
        return self.app.tasks.get(self.request.get("task"))

    def store_state(self) -> None:
        store = partial(results.mark_dropped, self.task or self.app, self.request, self.cause)
        if self.request.chord or self.request.chain:  # a chord that this ends calls its errbacks
            _in_fresh_context(store)
        else:
            store()


def _in_fresh_context(work: Callable[[], object]) -> None:
    """In a thread, where nothing shows of the task or request that dropped the call."""
    outcome = Future[object]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    BackgroundCall(run).wait(_ERRBACK_SECONDS)
    outcome.result(timeout=0)


def revoke(app: Celery, task: str, message: Message, cause: str) -> None:
    """For a call that was never stored, so that nothing could try again."""
    revocation = Revocation.of(app, task, "", message, cause)
    try:
        revocation.store_state()
    except Exception as error:  # each backend has its own errors
        logger.warning("Could not store REVOKED for %r (%s).", task, type(error).__name__)
    announce([revocation])


def announce(revocations: Iterable[Revocation]) -> None:
    """Send `task_revoked` and its event."""
    heard = [r for r in revocations if r.announced_by or signals.task_revoked.has_listeners(r.task)]
    if heard:
        # In a thread, so that handlers see nothing of the task or request that dropped the call.
        BackgroundCall(partial(_send, heard)).wait(_HANDLER_SECONDS)


def _send(revocations: list[Revocation]) -> None:
    for revocation in revocations:
        app, request, cause, worker = revocation
        how = {"terminated": False, "signum": None, "expired": cause == EXPIRED}
        signals.task_revoked.send(sender=revocation.task, request=request, **how)
        if worker:
            try:
                with app.events.default_dispatcher(hostname=worker) as dispatcher:
                    dispatcher.send("task-revoked", uuid=request.id, **how)
            except Exception as error:  # each transport has its own errors
                logger.warning("Could not send task-revoked (%s).", type(error).__name__)


def _request_of(app: Celery, message: Message | None) -> dict[str, Any]:
    if message is None:
        return {}
    properties = message.properties
    route = {"exchange": message.exchange, "routing_key": message.routing_key}
    request = {
        **message.headers,
        "properties": properties,
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "delivery_info": {**route, "priority": properties.get("priority"), "redelivered": False},
    }
    with suppress(Exception):  # a serializer can raise anything, and the headers say enough
        request |= payload_of(app, message)
    return request
