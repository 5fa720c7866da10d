"""Which queue a message was routed to, and how to reach that queue after a delay."""

import re
from functools import lru_cache
from math import ceil
from typing import Any

from celery import Celery

#: With quorum queues, Celery delays a message through exchanges that read 28 bits from its key.
_DELAY_PREFIX = "celery_delayed_"
_DELAY_BITS = re.compile(r"^([01]\.){28}")


def queues_of(app: Celery, exchange: str, routing_key: str) -> list[Any]:
    """The app's queues that this route leads to, as far as names alone show it."""
    queues: dict[str, Any] = app.amqp.queues
    if not exchange:
        return [queues[routing_key]] if routing_key in queues else []
    # A delayed message names whichever of the delay exchanges it last waited for.
    key, was_delayed = _DELAY_BITS.sub("", routing_key), exchange.startswith(_DELAY_PREFIX)
    return [
        queue
        for queue in list(queues.values())
        if queue.routing_key == key and (was_delayed or exchange == queue.exchange.name)
    ]


def queue_name(app: Celery, exchange: str, routing_key: str) -> str:
    """The same for every route to one queue."""
    if not exchange:
        return routing_key
    names = sorted(queue.name for queue in queues_of(app, exchange, routing_key))
    return ",".join(names) or f"{exchange}/{_DELAY_BITS.sub('', routing_key)}"


def delayed(app: Celery, exchange: str, routing_key: str, delay: float) -> tuple[str, str] | None:
    """A route on which RabbitMQ delays the message, where Celery would use one.

    A quorum queue's consumer cannot raise its prefetch, so messages with an ETA would block it.
    """
    if app.conf.get("broker_native_delayed_delivery_queue_type") is None:  # before Celery 5.5
        return None
    for queue in queues_of(app, exchange, routing_key):
        quorum = (queue.queue_arguments or {}).get("x-queue-type") == "quorum"
        if quorum and queue.exchange.type != "direct" and driver_of(app) == "amqp":
            # Whole seconds: with none, the message would come straight back.
            return f"{_DELAY_PREFIX}27", ".".join([*f"{ceil(delay):028b}", queue.routing_key])
    return None


@lru_cache(maxsize=8)
def driver_of(app: Celery) -> str:
    with app.connection_for_write() as connection:
        return str(connection.transport.driver_type)
