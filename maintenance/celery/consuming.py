"""Has a worker consume the companion of each queue, for as long as it consumes that queue."""

import logging
from typing import Any

from celery import Celery, bootsteps

from . import companions, internals, routing
from .discovery import guarded_in
from .task import is_guarded

logger = logging.getLogger("maintenance")


class Companions(bootsteps.StartStopStep):
    """Starts again after each reconnection, when Celery has made a new consumer."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, parent: Any) -> None:
        app, consumer = parent.app, parent.task_consumer
        if not any(map(is_guarded, guarded_in(app))):
            return
        queues = companions.accompanied[app] = set()

        def accompany(queue: Any) -> Any:
            if companion := _usable_companion(app, queue, consumer.channel):
                queues.add(queue.name)
            return companion

        def part_with(name: str) -> str:
            queues.discard(name.removesuffix(companions.SUFFIX))
            return companions.name_for(name)

        internals.pair_queues(consumer, accompany, part_with)

    def stop(self, parent: Any) -> None:
        companions.accompanied.pop(parent.app, None)


def _usable_companion(app: Celery, queue: Any, channel: Any) -> Any:
    driver = routing.driver_of(app)
    try:
        if companion := companions.companion_of(queue, channel, driver):
            # A connection of its own, because RabbitMQ closes what it has refused something on.
            with app.connection_for_read() as connection:
                connection.ensure_connection(max_retries=0)
                companions.try_out(companion, connection.default_channel, driver)
    except Exception as error:  # each transport has its own errors
        logger.warning(
            "Could not use the queue %r (%s), so wakes will wait their turn in %r.",
            *(companions.name_for(queue.name), error, queue.name),
        )
        return None
    return companion
