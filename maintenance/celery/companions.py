"""A queue's companion carries first wakes, so that a hand-over does not wait for its backlog.

Losing a wake there costs only time: it is sent again, through the call's own queue.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from celery import Celery
from kombu import Queue

from . import internals

SUFFIX = ".maintenance-wakes"
#: An abandoned companion is deleted after this long, with what it holds.
_KEPT_SECONDS = 60
#: Redis cannot tell that a list has no consumer, so it keeps only this many of the latest wakes.
_MOST_WAKES = 1000
_PUSH = f"""
redis.call('LPUSH', KEYS[1], ARGV[1])
redis.call('LTRIM', KEYS[1], 0, {_MOST_WAKES - 1})
redis.call('EXPIRE', KEYS[1], {_KEPT_SECONDS})
"""

#: The queues whose companions this process consumes.
accompanied: dict[Celery, set[str]] = {}


def name_for(queue: str) -> str:
    return queue + SUFFIX


def companion_of(queue: Any, channel: Any, driver: str) -> Queue | None:
    """None where a second queue would change which worker gets a call, or in what order."""
    private = queue.exclusive or queue.auto_delete or queue.exchange.type == "fanout"
    if private or queue.no_declare or queue.name.endswith(SUFFIX):
        return None
    name = name_for(queue.name)
    if driver == "redis":
        # Under a strict order of queues, a companion would starve or overtake.
        takes_turns = channel.queue_order_strategy == "round_robin"
        return Queue(name) if takes_turns and channel.sep not in name else None
    arguments = queue.queue_arguments or {}
    if driver != "amqp" or arguments.get("x-single-active-consumer"):
        return None
    # A wake is only a copy of its call, so it must not turn up among the project's dead letters.
    kept = {key: value for key, value in arguments.items() if not key.startswith("x-dead-letter")}
    return Queue(
        name,
        durable=queue.durable,
        max_priority=queue.max_priority,
        queue_arguments={**kept, "x-expires": _KEPT_SECONDS * 1000},
        consumer_arguments=queue.consumer_arguments,
    )


def suits(task: Any, driver: str) -> bool:
    """RabbitMQ redelivers and dead-letters from the queue it delivered by, under its policies."""
    return driver == "redis" or not getattr(task, "acks_late", False)


def try_out(companion: Any, channel: Any, driver: str) -> None:
    """Raises if the broker refuses anything that using the companion takes."""
    if driver == "redis":
        _run(channel, f"{_PUSH}redis.call('DEL', KEYS[1])", SUFFIX, "")
        return
    companion(channel).declare()
    # No queue has an empty name, so this only shows whether the default exchange may be used.
    channel.basic_publish(channel.prepare_message(b"", properties={}), exchange="", routing_key="")
    if message := channel.basic_get(companion.name):
        channel.basic_reject(message.delivery_tag, requeue=True)


def diverted(channel: Any, queue: str) -> AbstractContextManager[None]:
    """What is published on this Redis channel goes to the queue's companion.

    The message still names its own route, so that is where kombu redelivers it.
    """
    return internals.redis_pushes_to(channel, partial(_run, channel, _PUSH, name_for(queue)))


def _run(channel: Any, script: str, queue: str, message: str) -> None:
    # On the list that workers read first: any other would wait for a more urgent backlog.
    with channel.conn_or_acquire() as client:
        client.eval(script, 1, internals.first_redis_list(channel, queue), message)
