"""Tasks that know nothing of this app. Only a site's processes import this module."""

from celery import shared_task
from django.db import transaction

from tests.harness.inside import gate_is_open, record, wait_for_gate


@shared_task(name="report")
def report(gate=None):
    record("start")
    if gate:
        wait_for_gate(gate)
    return "done"


@shared_task(name="write")
def write(gate):
    with transaction.atomic():  # which on SQLite shuts out every other writer
        report.run(gate)


@shared_task(name="flaky")
def flaky():
    record("start")
    if not gate_is_open("mended"):
        raise ValueError
