"""The tasks of the site that the browser looks at. Only that site's processes import this."""

from celery import shared_task

from maintenance import LeasedTask
from tests.harness.inside import record, wait_for_gate


@shared_task(base=LeasedTask, name="shop.sync", lease=["io", "db-{tenant}"], key="{tenant}")
def sync(tenant, password):
    if tenant == "tenant-1234":
        raise PermissionError(password)
    if tenant.endswith("7"):
        raise TimeoutError(password)


@shared_task(base=LeasedTask, name="shop.backup", lease="heavy", max_wait=1)
def backup():
    record("start")
    wait_for_gate("done")
