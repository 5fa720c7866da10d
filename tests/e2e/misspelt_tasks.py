from celery import shared_task

from maintenance import LeasedTask


@shared_task(base=LeasedTask, name="sync_tenant", lease="tenant-{tenant_key}")
def sync_tenant(tenant_id):
    return tenant_id
