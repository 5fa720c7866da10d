"""Lets a site's shell act as a worker, one message at a time, and as the holder of a lease."""

import contextvars
from contextlib import ExitStack

from celery import current_app, signals
from celery.worker.request import Request
from kombu.serialization import prepare_accept_content

from benchmarks.sites import require

#: Longer than any benchmark, so that a hold stays as it is with nothing to renew.
_FOREVER = 86400
_holds = {}


def connection_kept():
    """As in a worker, whose store keeps its connection between calls."""
    try:
        from maintenance.store import database
    except ImportError:  # release 0.1
        from maintenance.store import lines as database
    return database.main.kept_open()


def next_message():
    with current_app.pool.acquire(block=True) as broker:
        queue = current_app.conf.task_default_queue
        message = broker.default_channel.basic_get(queue, no_ack=True)
    require(message, "The broker has no message.")
    message.accept = prepare_accept_content(current_app.conf.accept_content)
    return message


def receive(task, number):
    """Send a call, and return it as a worker has it just before running it."""
    current_app.tasks[task].apply_async(kwargs={"number": number})
    return request_for(next_message())


def request_for(message):
    request = Request(message, app=current_app._get_current_object(), hostname="worker@benchmark")
    signals.task_received.send(sender=None, request=request)
    return request


def execute(request):
    # In a context of its own: a worker's message never arrives under another's hold.
    contextvars.Context().run(request.execute)


def park(tasks):
    """Let one call of each of these tasks arrive. Their lease must be held."""
    for number, task in enumerate(tasks):
        execute(receive(task, number))


def take(lease):
    """Hold a lease until `give_back`, across calls of the shell. Returns the hold's fence."""
    from maintenance import hold

    context, stack = _holds[lease] = contextvars.Context(), ExitStack()
    held = hold(lease, name=f"holder of {lease}", lease_ttl=_FOREVER)
    return context.run(stack.enter_context, held).fence


def give_back(lease):
    context, stack = _holds.pop(lease)
    context.run(stack.close)
