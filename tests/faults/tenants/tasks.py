from celery import shared_task
from django.contrib.auth.models import Group
from django.db import connection

from maintenance import LeasedTask
from tests.faults.tasks import witnessed
from tests.harness.inside import wait_for_gate


@shared_task(base=LeasedTask, lease="heavy")
def report(gate=None):
    with witnessed():
        if gate:
            wait_for_gate(gate)
        return [connection.schema_name, Group.objects.get().name]
