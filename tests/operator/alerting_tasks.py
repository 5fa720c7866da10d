"""Tasks for the tests of alerts on real workers. Only a site's processes import this module."""

from celery import shared_task
from django.dispatch import receiver

from maintenance import LeasedTask
from maintenance.signals import task_alert
from tests.harness.inside import gate_is_open, record, wait_for_gate


@receiver(task_alert)
def witness_alert(alert, **_):
    record("alert", name=alert.task_name, change=alert.change, state=alert.state)
    if gate_is_open("receivers hang"):
        wait_for_gate("never")


@shared_task(base=LeasedTask, name="sync", lease="heavy")
def sync():
    record("start")
    wait_for_gate("sync")


@shared_task(base=LeasedTask, name="backup", lease="heavy", max_wait=2)
def backup():
    record("start")


@shared_task(name="busy")
def busy():
    record("start")
    wait_for_gate("busy")


@shared_task(base=LeasedTask, name="dump", lease="heavy")
def dump(database):
    record("dump", database=database)
    if database == "secret-a" and not gate_is_open("repaired"):
        raise OSError(database)
