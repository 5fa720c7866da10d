"""The tasks of the fault tests. Only a site's processes import this module."""

import signal
import time
from contextlib import contextmanager, suppress

from celery import shared_task, signals
from django.conf import settings
from django.db import connection, transaction

from maintenance import Defer, LeasedTask, current_hold
from maintenance.celery import task as task_module
from tests.faults import tripwires
from tests.harness.inside import gate_is_open, record, wait_for_gate

if getattr(settings, "TRIPWIRES", False):
    tripwires.install()
if getattr(settings, "SENTRY", False):
    from tests.faults import sentry

    sentry.install()


@signals.task_prerun.connect
def witness_arrival(task, **_):
    if not task.ignore_result:
        record("arrived")


@signals.task_postrun.connect
def witness_departure(task, state, **_):
    if not task.ignore_result:
        record("left", state=state)


def witness_spare(task, guard, incoming, is_spare=task_module.is_spare):
    """A spare message fires none of Celery's signals."""
    if spare := is_spare(task, guard, incoming):
        record("spare", id=incoming.request["id"])
    return spare


task_module.is_spare = witness_spare


def guarded(name, **options):
    return shared_task(base=LeasedTask, name=name, **{"lease": "{lease}", **options})


@contextmanager
def witnessed():
    try:
        record("start", fence=current_hold().fence)
        yield
    except BaseException as error:
        record("end", how=type(error).__name__)
        raise
    record("end", how="returned")
    tripwires.enter_phase("release")


def work(gate=None, lease="heavy"):
    with witnessed():
        if gate:
            wait_for_gate(gate)
    return "done"


# Streaks and states belong to a task's name, so each part in a test has its own.
for part in ("holder", "waiter", "rival"):
    guarded(part)(work)
guarded("late", acks_late=True, reject_on_worker_lost=True)(work)
guarded("tracked", track_started=True)(work)


@guarded("stepwise", acks_late=True, time_slice=0.2)
def stepwise(gate, lease="heavy"):
    """Work through numbered units until the gate opens."""
    with witnessed():
        hold = current_hold()
        unit = hold.cursor or 0
        while not gate_is_open(gate):
            record("unit", number=unit)
            time.sleep(0.05)
            unit += 1
            hold.checkpoint(unit)
    return "done"


@guarded("stubborn")
def stubborn(gate, lease="heavy"):
    """Work on through SIGTERM and every exception."""
    previous = signal.signal(signal.SIGTERM, lambda *_: record("ignored"))
    with witnessed():
        while not gate_is_open(gate):
            with suppress(BaseException):
                record("alive")
                time.sleep(0.05)
    signal.signal(signal.SIGTERM, previous)


@guarded("busy")
def busy(gate, lease="heavy"):
    """Never sleep, so that under gevent no other greenlet gets to run."""
    with witnessed():
        while not gate_is_open(gate):
            sum(range(1000))
    return "done"


@guarded("transactional")
def transactional(gate, lease="heavy"):
    with witnessed(), transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SELECT 1")
        wait_for_gate(gate)
    return "done"


@guarded("vacuum")
def vacuum(gate, lease="heavy"):
    def take_long():
        if gate_is_open("vacuum may begin") and not gate_is_open(gate):
            record("vacuuming")
            wait_for_gate(gate)

    with witnessed(), connection.cursor() as cursor:
        wait_for_gate("vacuum may begin")
        connection.connection.set_progress_handler(take_long, 500)
        cursor.execute("VACUUM")
    return "done"


@guarded("hesitant")
def hesitant(gate, lease="heavy"):
    with witnessed():
        if not gate_is_open(gate):
            raise Defer("replica-lag", retry_after=0.5)
    return "done"


@guarded("failing")
def failing(lease="heavy"):
    with witnessed():
        raise OSError("disk full")


@guarded("hog", bind=True)
def hog(self, lease="heavy"):
    """Always has another call waiting for its lease."""
    with witnessed():
        self.delay()
        time.sleep(0.5)


@guarded("brief", ignore_result=True, lease="brief-{number}")
def brief(number):
    current_hold().checkpoint(number)


@shared_task(name="filler", bind=True)
def filler(self, seconds):
    """Keeps its queue as long as it is."""
    time.sleep(seconds)
    self.apply_async([seconds], queue=self.request.delivery_info["routing_key"])
