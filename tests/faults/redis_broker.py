"""A site's messages, as they lie in its private Redis."""

import json
import time
from itertools import chain

import kombu
import psutil

from tests.harness.brokers import COMPANION_SUFFIX


def queued(redis, site, queue="default"):
    """How many messages wait for a worker, in the queue and in its companion."""
    with redis.client() as client:
        return sum(map(client.llen, _lists(site, queue)))


def unacknowledged(redis, site):
    """How many messages a worker, living or dead, has taken and not yet answered for."""
    with redis.client() as client:
        return client.hlen(_unacked_key(site))


def redeliver(redis, site):
    """Put those back on their queues, as kombu does once the visibility timeout has passed."""
    options = site.settings["CELERY_BROKER_TRANSPORT_OPTIONS"] | {"visibility_timeout": 0}
    with kombu.Connection(redis.url, transport_options=options) as connection:
        connection.ensure_connection(max_retries=0)
        connection.default_channel.qos.restore_visible(num=None, interval=1)


def flush(redis, site):
    """Empty the broker. Returns the id and retry count of each message that this destroyed."""
    with redis.client() as client:
        looks = client.pipeline()
        for key in _lists(site, "default"):
            looks.lrange(key, 0, -1)
        *lists, taken, _ = looks.hvals(_unacked_key(site)).flushdb().execute()
    waiting = chain.from_iterable(lists)
    messages = [*map(json.loads, waiting), *(json.loads(entry)[0] for entry in taken)]
    return [(message["headers"]["id"], message["headers"]["retries"]) for message in messages]


def wait_until_empty(redis, site, queue="default"):
    """Wait until every message has been taken, and every task that arrived has left or died."""

    def empty():
        if queued(redis, site, queue) or unacknowledged(redis, site):
            return False
        latest = {entry["pid"]: entry["event"] for entry in site.witness.events()}
        busy = (pid for pid, event in latest.items() if event not in ("left", "spare"))
        return not any(map(psutil.pid_exists, busy))

    # Twice in a row, since a message on its way is for a moment in none of those places.
    site.wait_until(lambda: empty() and (time.sleep(0.5) or empty()), "the broker to be empty")


def next_message(redis, site, queue):
    """Return the message at the head of a queue that no worker reads, or of its companion."""

    def head():
        return next(filter(None, (client.lindex(key, -1) for key in _lists(site, queue))), None)

    with redis.client() as client:
        return site.wait_until(head, "a message")


def put(redis, site, message, queue):
    with redis.client() as client:
        client.lpush(_key(site, queue), message)


def _unacked_key(site):
    return f"{site.broker.prefix}:unacked"


def _lists(site, queue):
    """kombu keeps a list for each step of priority."""
    key = _key(site, queue)
    return [key + COMPANION_SUFFIX, key, *(f"{key}\x06\x16{step}" for step in (3, 6, 9))]


def _key(site, queue):
    return f"{site.broker.prefix}:{site.queue(queue)}"
