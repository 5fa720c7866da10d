"""Calls that release 0.1 parked. It stored `[args, kwargs, options]` instead of the message.

A migration cannot convert them: only the project's Celery app can decode a pickled or signed one.
"""

from celery import Celery
from kombu import serialization

from maintenance.store.transactions import StoredMessage

from .messages import Message, decoded


def message_from(app: Celery, task: str, stored: StoredMessage) -> Message:
    args, kwargs, options = decoded(app, stored)
    links = {"callbacks": options["link"], "errbacks": options["link_error"]}
    headers, properties, payload, _ = app.amqp.as_task_v2(
        name=task, args=args, kwargs=kwargs, **links, **options
    )
    serializer = serialization.registry.type_to_name[stored.content_type]  # type: ignore[attr-defined]
    content_type, encoding, body = serialization.dumps(payload, serializer)
    return Message(
        body.encode(encoding) if isinstance(body, str) else body,
        content_type,
        encoding,
        headers={**headers, **options["headers"]},
        properties={**properties, "priority": options.get("priority"), "delivery_mode": 2},
        exchange=options.get("exchange") or "",
        routing_key=options.get("queue") or options["routing_key"],
    )
