"""RabbitMQ's quorum queues and dead-letter exchanges."""

from urllib.parse import urlsplit

import celery
import pytest
from kombu import Exchange, Queue

from tests.e2e.replay import steps
from tests.e2e.replay.differential import SETTINGS, TASKS
from tests.e2e.replay.steps import new_id, send_traced, tick

# Collected here as well, where they get this module's `site`.
from tests.e2e.replay.test_calls import (  # noqa: F401
    comparison,
    test_a_parked_call_is_the_same_call,
)
from tests.e2e.steps import lease_held
from tests.harness import Site, environment
from tests.harness.brokers import virtual_host

BROKER = urlsplit(environment.BROKER_URL)
pytestmark = pytest.mark.skipif(
    BROKER.scheme != "amqp" or celery.VERSION < (5, 5), reason="Needs RabbitMQ and Celery 5.5"
)


@pytest.fixture(scope="module")
def site():
    # A virtual host of its own, because Celery's delay queues have fixed names.
    with virtual_host() as url, Site(TASKS, settings=SETTINGS, broker_url=url) as site:
        name = site.queue("default")
        # What a task rejects comes straight back to the queue.
        arguments = {"x-queue-type": "quorum", "x-dead-letter-exchange": name}
        site.settings |= {
            "CELERY_TASK_QUEUES": [
                Queue(name, Exchange(name, "topic"), name, queue_arguments=arguments)
            ],
            "CELERY_BROKER_TRANSPORT_OPTIONS": {"confirm_publish": True},
            "CELERY_BROKER_NATIVE_DELAYED_DELIVERY_QUEUE_TYPE": "classic",
            # Celery's own countdown never ends on a quorum queue if it is under a second.
            "CELERY_RESULT_CHORD_RETRY_INTERVAL": 1.5,
        }
        site.worker(concurrency=3)
        yield site


def test_ticks_are_twins_however_they_were_delayed(site):
    with lease_held(site):
        *replaced, last = (
            send_traced(site, "job", **tick(), **delay)
            for delay in ({"countdown": 1.5}, {}, {"countdown": 2.5})
        )
    site.wait_for_state(last, "SUCCESS")
    assert [site.state(call) for call in replaced] == ["REVOKED", "REVOKED"]


def test_bounces_back_off_and_lose_no_call(site):
    unbounced = site.wait_for_event("start", id=send_traced(site, "job"))
    with steps.tables_away(site):
        calls = [site.send("job", [number]) for number in range(12)]
        calls.append(site.send("job", countdown=1.5))
        for call in calls:
            site.wait_for_event("traced", id=call, count=2)
    for call in calls:
        site.wait_for_state(call, "SUCCESS")
        times = [entry["at"] for entry in site.witness.events("task_prerun", id=call)]
        assert times[1] - times[0] > 0.9
        assert len(site.witness.events("start", id=call)) == 1
    assert site.witness.events("start", id=calls[0])[0]["headers"] == unbounced["headers"]


@pytest.mark.parametrize("parked", [False, True], ids=["free", "parked"])
def test_a_dead_lettered_call_runs_again(site, parked):
    if parked:
        with lease_held(site):
            call = send_traced(site, "rejecting", [3])
    else:
        call = site.send("rejecting", [3])
    site.wait_for_event("task_success", id=call)
    assert [entry["rejections"] for entry in site.witness.events("start", id=call)] == [0, 1, 2, 3]


def test_rejections_add_up_across_waits(site):
    """A task that gives up after so many rejections would otherwise never do so."""
    gate = new_id()
    call = site.send("rejecting", [2, gate])
    for attempt in (1, 2):
        site.wait_for_event("start", id=call, count=attempt)
        # This one is granted the lease before the rejected message comes back.
        send_traced(site, "blocker", [turn := new_id()])
        site.open_gate(f"{gate}-{attempt}")
        site.wait_for_event("ignored", id=call, count=attempt)
        site.open_gate(turn)
    site.wait_for_event("task_success", id=call)
    assert [entry["rejections"] for entry in site.witness.events("start", id=call)] == [0, 1, 2]
