from celery import shared_task

from maintenance import LeasedTask, shared
from tests.harness.inside import record, wait_for_gate


@shared_task(base=LeasedTask, name="reader", lease=shared("db"))
def reader(gate):
    record("start")
    wait_for_gate(gate)
    record("end")


@shared_task(base=LeasedTask, name="dump", lease="db")
def dump():
    record("start")


@shared_task(base=LeasedTask, name="fetch", lease=shared("api"))
def fetch():
    pass
