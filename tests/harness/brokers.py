"""A private corner of a broker that other sites may be using too, and a result backend for it."""

import subprocess
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import kombu
import redis

from project import filesystem_broker
from tests.harness import environment

COMPANION_SUFFIX = ".maintenance-wakes"


def new_broker(url, directory):
    kinds = {"amqp": RabbitMQBroker, "filesystem": FilesystemBroker, "redis": RedisBroker}
    return kinds[url.partition(":")[0]](url, directory)


@contextmanager
def virtual_host(write=".*", read=".*"):
    """Give the URL of a new virtual host on the environment's RabbitMQ, with these permissions."""
    server, host = urlsplit(environment.BROKER_URL), f"maintenance-{uuid.uuid4().hex}"

    def control(*arguments):
        subprocess.run(["rabbitmqctl", "--quiet", *arguments], check=True)

    control("add_vhost", host)
    try:
        control("set_permissions", "--vhost", host, server.username, ".*", write, read)
        yield server._replace(path=f"/{host}").geturl()
    finally:
        control("delete_vhost", host)


class Broker:
    def __init__(self, url, directory):
        self.url = url
        self.directory = directory
        self.prefix = f"site-{uuid.uuid4().hex[:12]}"
        self.queues = set()

    def queue(self, name):
        """Return the broker's name for one of this site's queues."""
        self.queues.add(private_name := f"{self.prefix}-{name}")
        return private_name

    def settings(self):
        results = self.directory / "results"
        results.mkdir(exist_ok=True)
        return {
            "CELERY_BROKER_URL": self.url,
            "CELERY_CONTROL_EXCHANGE": self.prefix,
            "CELERY_EVENT_EXCHANGE": f"{self.prefix}.events",
            "CELERY_RESULT_BACKEND": f"tests.harness.inside.results:AtomicFiles+file://{results}",
            "CELERY_TASK_DEFAULT_QUEUE": self.queue("default"),
        }


class FilesystemBroker(Broker):
    def settings(self):
        return super().settings() | filesystem_broker.celery_settings(self.directory / "broker")

    def clean_up(self):
        """Everything is in the site's directory."""


class RedisBroker(Broker):
    def settings(self):
        options = {"global_keyprefix": f"{self.prefix}:"}
        return super().settings() | {
            "CELERY_BROKER_TRANSPORT_OPTIONS": options,
            "CELERY_RESULT_BACKEND": self.url,
            "CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS": options,
        }

    def length(self, name):
        """How many messages of the first priority wait in the queue with this private name."""
        with redis.Redis.from_url(self.url) as client:
            return client.llen(f"{self.prefix}:{name}")

    def clean_up(self):
        with redis.Redis.from_url(self.url) as client:
            if keys := list(client.scan_iter(f"{self.prefix}:*", count=1000)):
                client.unlink(*keys)


class RabbitMQBroker(Broker):
    def length(self, name):
        with kombu.Connection(self.url) as connection:
            return connection.channel().queue_declare(name, passive=True).message_count

    def clean_up(self):
        exchanges = [
            f"{self.prefix}.pidbox",
            f"reply.{self.prefix}.pidbox",
            f"{self.prefix}.events",
        ]
        with kombu.Connection(self.url) as connection:
            channel = connection.channel()
            for queue in self.queues:
                channel.queue_delete(queue)
                channel.queue_delete(queue + COMPANION_SUFFIX)
            for exchange in [*self.queues, *exchanges]:
                channel.exchange_delete(exchange)
