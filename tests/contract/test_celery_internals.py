"""What maintenance/celery/internals.py assumes of Celery and kombu. A failure names the change."""

import json
import pickle
import uuid
from functools import partial
from types import SimpleNamespace

import kombu
import pytest
import redis
from celery import Celery, Task, signals, states
from celery.app.task import Context
from celery.app.trace import build_tracer
from celery.exceptions import Ignore, Reject
from celery.worker import state as worker_state
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu.asynchronous.semaphore import LaxBoundedSemaphore

from maintenance.celery import internals


def new_app(**options):
    queue = uuid.uuid4().hex
    app = Celery(queue, set_as_current=False, fixups=[], **options)
    app.conf.update(
        broker_url="memory://", result_backend="cache+memory://", task_default_queue=queue
    )
    return app


@pytest.fixture
def app():
    with new_app() as app:
        yield app


def new_task(app, **options):
    def body():
        pass

    return app.task(body, name="task", shared=False, lazy=False, **options)


def received(task, **options):
    """A request as a worker's consumer makes it, and the list of its acknowledgements."""
    task.apply_async(**options)
    with task.app.connection_for_read() as broker:
        message = broker.default_channel.basic_get(task.app.main, no_ack=True)
    acks, kind = [], task.Request if isinstance(task.Request, type) else Request
    return kind(message, app=task.app, on_ack=lambda *_: acks.append(True)), acks


@pytest.fixture
def heard():
    names = []

    def hear(signal, **_):
        names.append(signal.name)

    watched = (signals.task_prerun, signals.task_postrun, signals.task_revoked)
    for signal in watched:
        signal.connect(hear)
    yield names
    for signal in watched:
        signal.disconnect(hear)


@pytest.fixture
def revoke():
    ids = []
    yield lambda task_id: (ids.append(task_id), worker_state.revoked.add(task_id))
    for task_id in ids:
        worker_state.revoked.discard(task_id)


def test_every_app_is_listed(app):
    assert app in internals.active_apps()


def test_reading_an_app_neither_configures_nor_finalizes_it():
    with Celery(set_as_current=False, fixups=[], broker="memory://") as app:
        assert "celery.chord" not in internals.registered_tasks(app)
        assert not internals.is_configured(app)
        assert internals.finalizes_itself(app)
        assert not app.finalized
        assert app.tasks is internals.registered_tasks(app)
        assert internals.is_configured(app)
    with new_app(autofinalize=False) as app:
        assert not internals.finalizes_itself(app)


def test_a_finalize_callback_reaches_later_apps(monkeypatch):
    monkeypatch.setattr("celery._state._on_app_finalizers", set())
    finalized = []
    internals.on_every_finalize(finalized.append)
    with new_app() as app:
        app.finalize()
    assert finalized == [app]


def test_a_new_task_is_reported_once_it_is_registered(app):
    found = []
    for _ in range(2):
        internals.on_new_task(app, found.append)
    task = new_task(app)
    assert [each for each in found if each.name == "task"] == [task]


def test_a_class_made_by_the_decorator_shows_its_app_at_once(app):
    seen = []

    class Base(Task):
        def __init_subclass__(cls):
            seen.append(internals.decorating_app(cls))

    class Written(Base):
        pass

    new_task(app, base=Written)
    assert seen == [None, app]


def test_revoked_ids_follow_the_worker(revoke):
    before = set(internals.revoked_ids())
    revoke("some id")
    assert internals.revoked_ids() != before
    assert internals.revoked_ids() == before | {"some id"}


def test_result_meta_is_what_the_backend_stores(app):
    request = Context(id=uuid.uuid4().hex)
    app.backend.store_result(request.id, {"a": 1}, "DEFERRED", request=request)
    meta = internals.result_meta(app.backend, {"a": 1}, "DEFERRED", request)
    assert meta == app.backend.get_task_meta(request.id)


def test_celery_s_own_headers_are_known(app):
    request, _ = received(new_task(app), headers={"tenant": 1}, compression="gzip", countdown=1)
    assert request.message.headers.keys() - internals.CELERY_HEADERS == {"tenant"}


def test_a_reject_shows_whether_it_requeues():
    assert internals.requeues(Reject(requeue=True))
    assert not internals.requeues(Reject())


def test_a_replaced_task_is_told_from_an_ignored_one(app):
    task = new_task(app)
    task.push_request(id="some id")
    with pytest.raises(Ignore) as raised:
        task.replace(task.s())
    assert internals.is_replacement(raised.value)
    assert not internals.is_replacement(Ignore())


def test_the_tracer_is_wrapped_outside_its_signals_and_gets_the_consumer_s_request(app, heard):
    class Wrapping(internals.WrapsTracer, Task):
        def _around_tracer(self, tracer, *call):
            heard.append(call[-1]["properties"])
            outcome = tracer(*call)
            heard.append("after")
            return outcome

    task = new_task(app, base=Wrapping)
    task.__trace__ = build_tracer(task.name, task, app=app)
    request, _ = received(task)
    request.request_dict["properties"] = {"from": "the consumer"}
    request.execute()
    assert heard == [{"from": "the consumer"}, "task_prerun", "task_postrun", "after"]


def test_an_ignored_message_is_acknowledged_and_leaves_no_trace(app, heard):
    request, acks = received(new_task(app, acks_late=True))
    error, info, runtime, _ = internals.ignored(Ignore())
    assert info.state == states.IGNORED
    request.on_success((1, error, runtime))  # as the pool reports it
    assert (acks, heard, app.AsyncResult(request.id).state) == ([True], [], "PENDING")


def test_an_ignore_is_reported_to_the_main_process_in_one_write(app):
    def body():
        raise Ignore("why")

    task = app.task(body, shared=False, lazy=False)
    traced = internals.shortened(build_tracer(task.name, task, app=app)("id", (), {}, {}))
    report = pickle.dumps(traced.retval)
    assert len(report) < 16384  # billiard's limit
    assert repr(pickle.loads(report).exception) == "Ignore('why')"


def test_requests_that_overtake_keep_their_order_among_themselves():
    started, semaphore = [], LaxBoundedSemaphore(1)
    worker = SimpleNamespace(
        semaphore=semaphore, process_task=partial(semaphore.acquire, started.append)
    )
    internals.let_overtake(worker, str.isupper)
    for request in "abCdEF":
        worker.process_task(request)
    for _ in range(5):
        semaphore.release()
    assert "".join(started) == "aCEFbd"


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_discard_can_be_taken_over(app, heard, revoke, taken_over):
    task = new_task(app)
    internals.intercept_discards(task, lambda message: taken_over)
    request, acks = received(task)
    worker_state.task_reserved(request)
    revoke(request.id)
    assert request.revoked()
    assert request.revoked()
    assert acks == [True]
    assert request not in worker_state.reserved_requests
    assert heard == ([] if taken_over else ["task_revoked"])
    assert app.AsyncResult(request.id).state == ("PENDING" if taken_over else "REVOKED")


def test_the_termination_of_a_running_call_is_never_taken_over(app, heard):
    class Pool:
        def terminate_job(self, pid, signal):
            pass

    task = new_task(app)
    internals.intercept_discards(task, lambda message: True)
    request, _ = received(task)
    request.on_accepted(pid=0, time_accepted=1)
    request.terminate(Pool())
    assert heard == ["task_revoked"]


def test_a_worker_adds_and_cancels_queues_in_pairs(app):
    def consumed():
        return {queue.name for queue in consumer.queues}

    with app.connection_for_read() as broker:
        consumer = app.amqp.TaskConsumer(broker)
        worker = SimpleNamespace(app=app, task_consumer=consumer)
        internals.pair_queues(consumer, lambda queue: kombu.Queue(f"{queue.name}+"), "{}+".format)
        own = {app.main, f"{app.main}+"}
        assert consumed() == own
        Consumer.add_task_queue(worker, "other")
        assert consumed() == own | {"other", "other+"}
        assert consumer.consuming_from("other+")
        Consumer.cancel_task_queue(worker, "other")
        assert consumed() == own


@pytest.fixture(params=[{}, {"global_keyprefix": "site:", "priority_steps": [2, 5], "sep": ":"}])
def redis_channel(request, monkeypatch):
    """A channel, and the commands that it would have sent to a server."""
    commands = []
    monkeypatch.setattr(
        redis.Redis, "execute_command", lambda _, *args, **__: commands.append(args)
    )
    with kombu.Connection("redis://127.0.0.1:6379/0", transport_options=request.param) as broker:
        yield broker.default_channel, commands


def test_a_redis_push_can_be_taken_over(redis_channel):
    channel, commands = redis_channel
    producer, taken = kombu.Producer(channel), []
    commands.clear()
    with internals.redis_pushes_to(channel, taken.append):
        producer.publish("body", routing_key="queue")
    assert commands == []
    producer.publish("body", routing_key="queue")
    ours, kombus = map(json.loads, (*taken, commands[0][2]))
    assert ours["properties"].pop("delivery_tag") != kombus["properties"].pop("delivery_tag")
    assert ours == kombus


def test_eval_reaches_the_list_of_a_queue_s_most_urgent_messages(redis_channel):
    channel, commands = redis_channel
    kombu.Producer(channel).publish("body", routing_key="q", priority=channel.priority_steps[0])
    with channel.conn_or_acquire() as client:
        client.eval("script", 1, internals.first_redis_list(channel, "q"))
    (push, pushed_to, _), (*_, evaluated_on) = commands[-2:]
    assert (push, pushed_to) == ("LPUSH", evaluated_on)
