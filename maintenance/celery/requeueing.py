"""Hands parked calls back to the broker, as ordinary messages."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from celery import Celery

from maintenance.exceptions import OperationError
from maintenance.rules.calls import Call
from maintenance.rules.digests import digest
from maintenance.store import holds, outbox

from . import apps, messages
from .publisher import UNDECODABLE, message_of


def app_for(app_name: str, task: str, *, must_know: bool) -> Celery:
    """Raises `OperationError` if the call could not be sent, or a worker would throw it away."""
    app = apps.find(app_name, task)
    if app is None:
        raise OperationError(f"The Celery app {app_name!r} is not loaded in this process.")
    if must_know and task not in app.tasks:
        raise OperationError(
            f"No task {task!r} is known here, and a worker without it would discard the calls. "
            "Name the task that takes them with --as, or add --force if only workers import it."
        )
    return app


def requeue(calls: Iterable[Call], new_name: str | None) -> None:
    """Each call is let go only once the broker has confirmed it."""
    producers: dict[Celery, Any] = {}
    sent: list[str] = []
    with ExitStack() as stack:
        stack.callback(lambda: outbox.leave_to_broker(sent))
        for call in calls:
            if stored := outbox.messages([call.id]).get(call.id):
                app = app_for(call.origin.app, call.task, must_know=False)
                try:
                    message = _as_new(message_of(app, call, stored), call, new_name)
                except UNDECODABLE:
                    problem = f"A call of {call.task!r} cannot be decoded: check accept_content."
                    raise OperationError(problem) from None
                if app not in producers:
                    options = {**app.conf.broker_transport_options, "confirm_publish": True}
                    connection = app.connection_for_write(transport_options=options)
                    stack.enter_context(connection).ensure_connection(max_retries=0)
                    producers[app] = connection.Producer(auto_declare=False)
                messages.publish(app, producers[app], message)
            sent.append(call.id)


def _as_new(message: messages.Message, call: Call, new_name: str | None) -> messages.Message:
    headers = {k: v for k, v in message.headers.items() if k not in messages.BROKER_HEADERS}
    properties = dict(message.properties)
    if new_name and "task" not in headers:
        raise OperationError("A call sent with Celery's protocol 1 cannot be renamed.")
    if new_name:
        headers["task"] = new_name
    if call.expires_at is None and headers.get("expires"):  # waived, as for work that has begun
        headers["expires"] = None
        properties.pop("expiration", None)
    continues = call.is_retry or holds.read_cursor(call) is not None
    # The same id each time, so that workers run it once if this is cut short and repeated.
    cursor_key = call.cursor_key if continues else ""
    properties["message_id"] = messages.new_message_id(cursor_key, digest(call.id))
    properties.pop("MessageDeduplicationId", None)
    return message._replace(headers=headers, properties=properties)
