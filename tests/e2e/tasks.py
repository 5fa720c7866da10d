"""The tasks of the end-to-end sites. Only a site's processes import this module."""

import time

from celery import group, shared_task
from django.dispatch import receiver

from maintenance import LeasedTask, current_hold
from maintenance.signals import task_deferred
from tests.harness.inside import gate_is_open, record, wait_for_gate


def plain(function):
    return shared_task(name=function.__name__)(function)


def guarded(**options):
    def register(function):
        return shared_task(base=LeasedTask, name=function.__name__, lease="heavy", **options)(
            function
        )

    return register


@receiver(task_deferred)
def witness_deferral(outcome, **_):
    record("deferred", task=outcome.task_name)


@guarded()
def blocker(gate):
    record("start", gate=gate)
    wait_for_gate(gate)


@guarded(bind=True)
def backup(self):
    record("start", tenant=(self.request.headers or {}).get("tenant"))
    return "backed up"


@guarded()
def fragile():
    if not gate_is_open("repaired"):
        record("failed")
        raise OSError("disk full")
    record("succeeded")


@guarded(rate_limit="1/h")
def limited():
    record("start")


@guarded(min_interval=2.5)
def report():
    record("start")


@guarded(time_slice=2)
def long_sync(unit_seconds):
    """Work through numbered units until the test says that there are no more."""
    hold = current_hold()
    unit = hold.cursor or 0
    while not gate_is_open("synced"):
        record("unit", number=unit)
        time.sleep(unit_seconds)
        unit += 1
        hold.checkpoint(unit, done=unit)
    return unit


@guarded()
def add(x, y):
    return x + y


@guarded()
def total(numbers):
    return sum(numbers)


@guarded()
def divide(x, y):
    return x / y


@guarded(bind=True, max_retries=2)
def retry_twice(self, gate=None):
    record("attempt", retries=self.request.retries)
    if gate:
        wait_for_gate(gate)
    if self.request.retries < 2:
        raise self.retry(countdown=0)
    return self.request.retries


@guarded(bind=True, autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
def autoretry_twice(self):
    record("attempt", retries=self.request.retries)
    if self.request.retries < 2:
        raise ConnectionError
    return self.request.retries


@guarded(bind=True)
def replace_with_task(self):
    return self.replace(add.s(20, 22))


@guarded(bind=True)
def replace_with_group(self):
    return self.replace(group(add.s(1, 1), add.s(2, 2)))


@guarded(bind=True)
def describe_request(self, *args, **kwargs):
    request = self.request
    return {
        "args": args,
        "argsrepr": request.argsrepr,
        "kwargs": kwargs,
        "kwargsrepr": request.kwargsrepr,
        "priority": request.delivery_info["priority"],
        "retries": request.retries,
        "routing_key": request.delivery_info["routing_key"],
        "tenant": request.headers["tenant"],
        "timelimit": request.timelimit,
        "worker": request.hostname,
    }


@plain
def double(x):
    return 2 * x


@plain
def on_success(result, *, label):
    record("linked", result=result, label=label)


@plain
def on_error(request, error, traceback, *, label):
    record("linked", error=type(error).__name__, label=label)


@plain
def foreign():
    """Stands for a task of another package, which knows nothing about leases."""
    record("start")
    return "foreign result"


@plain
def per_tenant(tenant):
    record("start", tenant=tenant)
    wait_for_gate(tenant)
    return list(current_hold().leases)


@guarded(max_wait=1)
def dump(database):
    record("start", database=database)
    if database == "missing":
        raise LookupError
