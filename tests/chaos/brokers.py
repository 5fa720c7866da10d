"""The brokers that a run can use, and what it does to a site's messages in each."""

import os
import shutil
import socket
from contextlib import suppress

import amqp
import kombu
import redis
from kombu.exceptions import OperationalError

from tests.faults import redis_broker, servers
from tests.faults.servers import HOST, UNPRIVILEGED, find_program, free_port
from tests.harness import Process
from tests.harness.brokers import COMPANION_SUFFIX

ERRORS = (OperationalError, redis.RedisError, amqp.ConnectionError, OSError)


class Redis(servers.Redis):
    # A worker killed while it restores messages would stop all redelivery for five minutes.
    options = {"unacked_mutex_expire": 2}
    immune_to = ()

    queued = redis_broker.queued
    unacknowledged = redis_broker.unacknowledged
    redeliver = redis_broker.redeliver
    flush = redis_broker.flush


class RabbitMQ(servers.Server):
    """With a port mapper of its own, so that it never meets another node on the machine."""

    # Without confirms, a crash loses messages that their sender takes for sent.
    options = {"confirm_publish": True}
    #: It redelivers by itself, whenever a worker is killed.
    immune_to = ("redeliver_messages",)
    _mapper = None

    @property
    def url(self):
        return f"amqp://guest:guest@{HOST}:{self.port}//"

    def prepare(self):
        port, home = str(free_port()), str(self.directory)
        command = [find_program("epmd"), "-address", HOST, "-port", port]
        self._mapper = Process("epmd", command, self.directory / "epmd.log", **UNPRIVILEGED)
        own = {
            "NODENAME": "chaos@localhost",
            "NODE_IP_ADDRESS": HOST,
            "NODE_PORT": str(self.port),
            "DIST_PORT": str(free_port()),
            "SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            **{name: f"{home}/{name.lower()}" for name in ("MNESIA_BASE", "LOG_BASE")},
            **{name: f"{home}/{name.lower()}" for name in ("CONF_ENV_FILE", "CONFIG_FILE")},
            "ENABLED_PLUGINS_FILE": f"{home}/plugins",
        }
        self.env = {f"RABBITMQ_{name}": value for name, value in own.items()}
        self.env |= {"HOME": home, "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        self.env |= {"ERL_EPMD_PORT": port, "ERL_EPMD_ADDRESS": HOST}

    def command(self):
        # Debian's script on the PATH would switch to the system's own node.
        unwrapped = shutil.which("rabbitmq-server", path="/usr/lib/rabbitmq/bin")
        return [unwrapped or find_program("rabbitmq-server")]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def crash(self):
        if self.process:
            self.process.kill()  # The whole group: the process itself is only a script.

    def __exit__(self, *exc_info):
        if self._mapper:
            self._mapper.kill()
        super().__exit__(*exc_info)

    def queued(self, site):
        def length(channel, name):
            return channel.queue_declare(name, passive=True).message_count

        return sum(self._in_each_queue(site, length))

    def unacknowledged(self, site):
        """Only live workers can have any, and AMQP does not tell how many."""
        return 0

    def redeliver(self, site):
        """A dead worker's messages are back already."""

    def flush(self, site):
        def take_all(channel, name):
            taken = iter(lambda: channel.basic_get(name, no_ack=True), None)
            return [(message.headers["id"], message.headers["retries"]) for message in taken]

        return [attempt for taken in self._in_each_queue(site, take_all) for attempt in taken]

    def _in_each_queue(self, site, action):
        results, queue = [], site.queue("default")
        with kombu.Connection(self.url) as connection:
            connection.ensure_connection(max_retries=0)
            for name in (queue, queue + COMPANION_SUFFIX):
                with suppress(amqp.NotFound):  # No worker has declared it again yet.
                    results.append(action(connection.channel(), name))
        return results


BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}
