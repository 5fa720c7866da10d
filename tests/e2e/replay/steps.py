"""Steps for the tests of replay. Those without a `site` run inside one."""

import time
import uuid
from contextlib import contextmanager

from celery import current_app
from celery.events.receiver import EventReceiver

from tests.harness.inside import record


def new_id():
    return uuid.uuid4().hex


def tick(**headers):
    return {"headers": {"periodic_task_name": "nightly", **headers}}


def send_traced(site, *args, count=1, **options):
    """Send a call, and wait until the worker has dealt with its message."""
    call = site.send(*args, **options)
    site.wait_for_event("traced", id=call, count=count)
    return call


def send_as_a_stranger(task, args, task_id):
    """As a program does that has Celery, but neither the project's tasks nor this package."""
    headers, properties, body, _ = current_app.amqp.as_task_v2(task_id, task, args, {})
    queue = current_app.amqp.queues[current_app.conf.task_default_queue]
    with current_app.producer_or_acquire() as producer:
        producer.publish(body, routing_key=queue.name, headers=headers, **properties)


def parked_message(task_id):
    from maintenance.celery.messages import Message
    from maintenance.models import Call
    from maintenance.store import outbox

    call_id = Call.objects.get(task_id=task_id).id
    return call_id, Message.of(outbox.messages([call_id])[call_id])


def send_wake(call_id, message):
    from maintenance.celery import messages

    messages.send_again(current_app, message, {messages.WAKE_HEADER: f"{call_id}@{time.time()}"})


def forget(task):
    from maintenance.operations import actions

    actions.forget(task, actions.operator("test"))


def _rename_table(old, new):
    from django.db import connection

    connection.cursor().execute(f"ALTER TABLE {old} RENAME TO {new}")


@contextmanager
def tables_away(site):
    site.call(_rename_table, "maintenance_call", "away")
    try:
        yield
    finally:
        site.call(_rename_table, "away", "maintenance_call")


def start_monitor(site):
    """Record the site's task events, as Flower would see them."""
    code = f"import django; django.setup(); from {__name__} import _monitor; _monitor()"
    return site.spawn("monitor", ["-c", code])


def _monitor():
    class Monitor(EventReceiver):
        def on_consume_ready(self, *args, **kwargs):
            record("monitoring")

    def heard(event):
        record(event["type"], id=event.get("uuid"), expired=event.get("expired"))

    with current_app.connection_for_read() as connection:
        Monitor(connection, handlers={"*": heard}, app=current_app).capture()
