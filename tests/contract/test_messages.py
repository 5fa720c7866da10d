"""What is stored of a message, and what becomes of it on its way back to the broker."""

import contextvars
import json
import uuid

import pytest
from celery import chord, signals
from kombu.transport import memory

from maintenance import Defer, hold, models
from maintenance.store import sweeping
from tests.operator.command_tools import maintenance


def test_a_body_cannot_change_the_headers_that_its_call_is_parked_with(stage):
    seen = []

    def visit():
        route = task.request.headers["route"]
        seen.append(list(route))
        route.pop()
        if len(seen) == 1:
            raise Defer("later", retry_after=60)

    task = stage.task("visit", visit)
    stage.call(task, headers={"route": ["north", "south"]})
    stage.pass_time(61)
    stage.work()
    assert seen == [["north", "south"]] * 2


def test_a_message_that_names_no_encoding_is_parked_and_runs(stage):
    """Clients in other languages may leave it out, and Celery then assumes UTF-8."""
    ran = []
    holding, task = stage.start(stage.task("holder")), stage.task("sync", ran.append)
    headers = {"task": task.name, "id": uuid.uuid4().hex}
    with stage.app.connection_for_write() as broker:
        channel = broker.default_channel
        body = json.dumps([["é"], {}, {}], ensure_ascii=False).encode()
        message = channel.prepare_message(body, content_type="application/json", headers=headers)
        channel.basic_publish(message, exchange="", routing_key=stage.queue)
    stage.execute(stage.messages())
    assert (stage.messages(), models.Message.objects.count()) == ([], 1)
    holding.end()
    stage.work()
    assert ran == ["é"]


def test_a_wake_is_sent_again_at_once_after_the_transport_s_own_error(stage, monkeypatch):
    """Such as redis-py's, which is neither an `OSError` nor kombu's `OperationalError`."""
    holding = stage.start(stage.task("holder"))
    call = stage.call(stage.task("sync"))

    def fail(*_, **__):
        raise memory.Transport.connection_errors[0]("The connection is gone.")

    with monkeypatch.context() as outage:
        outage.setattr(memory.Channel, "_put", fail)
        holding.end()
        for _ in range(5):
            stage.pass_time(600)
    stage.pass_time(1.5)
    stage.work()
    assert call.state == "SUCCESS"


@pytest.fixture
def tenant():
    """Stamped on each message that is published, as multi-tenant projects do."""
    current = contextvars.ContextVar("tenant", default="public")

    def stamp(headers, **_):
        headers["tenant"] = current.get()

    signals.before_task_publish.connect(stamp)
    yield current
    signals.before_task_publish.disconnect(stamp)


def test_a_chord_s_errback_gets_nothing_from_the_code_that_dropped_its_part(stage, tenant):
    part, total = stage.task("part"), stage.task("total", sum, lease="other")

    @stage.app.task(name="errback", shared=False)
    def errback(task_id):
        pass

    with hold("heavy", lease_ttl=3600):
        parts = [part.s().set(expires=100) for _ in range(2)]
        chord(parts, total.s().on_error(errback.s())).apply_async()
        stage.work()
        stage.pass_time(101, sweep=False)
        tenant.set("north")
    sweeping.sweep_calls()
    sent = [(message.headers["task"], message.headers["tenant"]) for message in stage.messages()]
    assert sent == [("errback", "public")]


@pytest.mark.parametrize("header", ["CC", "x-delay", "x-deduplication-header"])
def test_a_requeued_message_is_not_copied_delayed_or_refused_again(stage, header):
    stage.start(stage.task("holder"))
    stage.call(stage.task("sync"), headers={header: ["audit"], "tenant": "south"})
    assert maintenance("requeue", "sync").code == 0
    [message] = stage.messages()
    assert {header, "tenant"} & message.headers.keys() == {"tenant"}
