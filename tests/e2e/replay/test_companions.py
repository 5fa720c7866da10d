"""First wakes pass a queue's backlog, through a companion queue."""

from contextlib import contextmanager
from urllib.parse import urlsplit

import kombu
import pytest
import redis
from celery import current_app

from tests.e2e.replay.differential import TASKS
from tests.e2e.replay.steps import new_id, send_traced
from tests.e2e.steps import lease_held
from tests.harness import Site, environment
from tests.harness.brokers import COMPANION_SUFFIX, virtual_host

BROKER = urlsplit(environment.BROKER_URL)
pytestmark = pytest.mark.skipif(
    BROKER.scheme not in ("amqp", "redis"), reason="Needs RabbitMQ or Redis"
)
on_rabbitmq = pytest.mark.skipif(BROKER.scheme != "amqp", reason="Needs RabbitMQ")
on_redis = pytest.mark.skipif(BROKER.scheme != "redis", reason="Needs Redis")


def _ask(command, worker, arguments):
    return current_app.control.broadcast(
        command, arguments, destination=[worker], reply=True, limit=1, timeout=30
    )[0][worker]


def consumed(site, worker):
    return {queue["name"] for queue in site.call(_ask, "active_queues", worker.name, {})}


def both(queue):
    return {queue, queue + COMPANION_SUFFIX}


@pytest.fixture
def site(new_site):
    return new_site(TASKS)


@contextmanager
def parked_on_other(site, task, *args, **options):
    """The call is parked by a worker of the queue "other", and granted as the block ends."""
    site.worker(pool="solo", wait=False)
    worker = site.worker(concurrency=1, queues=["other"], args=["--prefetch-multiplier=1"])
    with lease_held(site):
        yield worker, send_traced(site, task, args, queue=site.queue("other"), **options)


def test_a_wake_passes_the_backlog(site):
    other, gate = site.queue("other"), new_id()
    with parked_on_other(site, "job", priority=6) as (_, call):
        fillers = [site.send("filler", [gate], queue=other) for _ in range(30)]
        site.wait_for_event("start", id=fillers[0])
    site.wait_until(lambda: site.broker.length(other + COMPANION_SUFFIX), "the wake")
    site.open_gate(gate)
    last = site.wait_for_event("start", id=fillers[-1])
    assert site.wait_for_event("start", id=call)["at"] < last["at"]


def test_a_wake_passes_what_the_worker_has_prefetched(site):
    other, gate = site.queue("other"), new_id()
    site.worker(pool="solo", wait=False)
    worker = site.worker(concurrency=1, queues=["other"], args=["--prefetch-multiplier=20"])

    def reserved():
        return len(site.call(_ask, "reserved", worker.name, {}))

    with lease_held(site):
        call = send_traced(site, "job", (), queue=other)
        fillers = [site.send("filler", [gate], queue=other) for _ in range(5)]
        site.wait_for_event("start", id=fillers[0])
        site.wait_until(lambda: reserved() == 4, "the others to be prefetched")
    site.wait_until(lambda: reserved() >= 5, "the wake")
    site.open_gate(gate)
    site.wait_for_event("start", id=fillers[-1])
    started = [event["id"] for event in site.witness.events("start", worker=worker.name)]
    assert started == [fillers[0], call, *fillers[1:]]


def test_a_companion_is_consumed_only_with_its_queue(site):
    other = site.queue("other")
    with parked_on_other(site, "job") as (worker, call):
        assert consumed(site, worker) == both(other)
        site.call(_ask, "cancel_consumer", worker.name, {"queue": other})
        site.wait_until(lambda: not consumed(site, worker), "both to be cancelled")

    # On Redis, a poll that was under way may take the first wake and put it in its own queue.
    site.wait_until(lambda: sum(map(site.broker.length, both(other))) > 1, "a second wake")
    assert site.broker.length(other + COMPANION_SUFFIX) <= 1
    assert not site.witness.events("start", id=call)

    site.call(_ask, "add_consumer", worker.name, {"queue": other})
    site.wait_until(lambda: consumed(site, worker) == both(other), "both to be consumed")
    site.wait_for_event("traced", id=call, count=3)
    assert len(site.witness.events("start", id=call)) == 1


def test_a_worker_with_no_guarded_task_has_no_companion(new_site):
    site = new_site("tests.e2e.plain_tasks")
    assert consumed(site, site.worker(concurrency=1)) == {site.queue("default")}


@on_redis
def test_a_strict_order_of_queues_is_left_alone(site):
    site.settings["CELERY_BROKER_TRANSPORT_OPTIONS"] |= {"queue_order_strategy": "sorted"}
    other = site.queue("other")
    with parked_on_other(site, "job") as (worker, _):
        assert consumed(site, worker) == {other}
        worker.stop()
    site.wait_until(lambda: site.broker.length(other), "the wake")
    assert not site.broker.length(other + COMPANION_SUFFIX)


@on_redis
def test_an_abandoned_list_expires(site):
    companion = site.queue("other") + COMPANION_SUFFIX
    with parked_on_other(site, "job") as (worker, _):
        worker.stop()
    site.wait_until(lambda: site.broker.length(companion), "the wake")
    with redis.Redis.from_url(site.broker.url) as client:
        assert client.ttl(f"{site.broker.prefix}:{companion}") > 0


def test_a_late_acknowledged_call_is_redelivered_to_its_own_queue(site):
    other = site.queue("other")
    with parked_on_other(site, "late", new_id()) as (worker, call):
        pass
    site.wait_for_event("start", id=call)
    worker.kill()
    if BROKER.scheme == "redis":
        options = site.settings["CELERY_BROKER_TRANSPORT_OPTIONS"] | {"visibility_timeout": 0}
        with kombu.Connection(site.broker.url, transport_options=options) as connection:
            connection.default_channel.qos.restore_visible(num=None, interval=1)
    site.wait_until(lambda: site.broker.length(other), "the redelivery")
    assert not site.broker.length(other + COMPANION_SUFFIX)


@on_rabbitmq
def test_a_companion_has_its_queues_arguments_and_expires(site):
    name = site.queue("default")
    arguments = {"x-max-priority": 5, "x-max-length": 50}
    own = kombu.Queue(name, queue_arguments={**arguments, "x-dead-letter-exchange": name})
    site.settings["CELERY_TASK_QUEUES"] = [own]
    assert consumed(site, site.worker(concurrency=1)) == both(name)
    expected = kombu.Queue(name + COMPANION_SUFFIX, queue_arguments=arguments, expires=60)
    with kombu.Connection(site.broker.url) as connection:
        expected(connection.channel()).declare()  # RabbitMQ refuses this if they differ.


@on_rabbitmq
def test_a_worker_carries_on_if_the_declaration_is_refused(site):
    other = site.queue("other")
    with kombu.Connection(site.broker.url) as connection:
        kombu.Queue(other + COMPANION_SUFFIX, max_length=1)(connection.channel()).declare()
    with parked_on_other(site, "job") as (worker, call):
        assert "Could not use the queue" in worker.log
    site.wait_for_state(call, "SUCCESS")
    assert not site.broker.length(other + COMPANION_SUFFIX)
    assert "Traceback" not in worker.log


@on_rabbitmq
@pytest.mark.parametrize("denied", ["write", "read"])
def test_a_worker_without_permission_has_no_companion(denied):
    patterns = {"write": "^(?!amq.default)", "read": "^(?!.*wakes$)"}
    with virtual_host(**{denied: patterns[denied]}) as url, Site(TASKS, broker_url=url) as site:
        assert consumed(site, site.worker(concurrency=1)) == {site.queue("default")}
