"""Real django-tenants and tenant-schemas-celery, with our tables in the shared schema."""

import pytest

from tests.faults.steps import assert_ran_once, lease_status, starts

pytestmark = pytest.mark.servers("redis-server")

REPORT = "tests.faults.tenants.tasks.report"
SHARED_APPS = [
    "django_tenants",
    "django.contrib.contenttypes",
    "django_celery_beat",
    "maintenance",
    "tests.faults.tenants",
    "tests.harness.inside",
]
TENANT_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]


@pytest.fixture(params=["public", "Shared-Schema"])
def site(request, make_site, postgresql):
    settings = {
        "SITE_APP_CLASS": "tenant_schemas_celery.app.CeleryApp",
        "CELERY_IMPORTS": ["tests.faults.tenants.tasks"],
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "INSTALLED_APPS": [*SHARED_APPS, "django.contrib.auth"],
        "SHARED_APPS": SHARED_APPS,
        "TENANT_APPS": TENANT_APPS,
        "TENANT_MODEL": "tenants.Tenant",
        "TENANT_DOMAIN_MODEL": "tenants.Domain",
        "PUBLIC_SCHEMA_NAME": request.param,
        "MIDDLEWARE": [],
        "ROOT_URLCONF": None,
    }
    engine = {"ENGINE": "django_tenants.postgresql_backend"}
    site = make_site(settings=settings, database_options=engine, migrate=False)
    postgresql.query(f'CREATE SCHEMA IF NOT EXISTS "{request.param}"', database=site.database.name)
    site.call(create_tenants)
    return site


def create_tenants():
    from django.contrib.auth.models import Group
    from django.core.management import call_command
    from django.db import connection
    from django_tenants.utils import schema_context

    from tests.faults.tenants.models import Tenant

    call_command("migrate_schemas", shared=True, verbosity=0)
    with connection.schema_editor() as editor:
        editor.create_model(Tenant)
    for name in ("north", "south"):
        Tenant(schema_name=name).save(verbosity=0)
        with schema_context(name):
            Group.objects.create(name=f"{name}'s row")


def send_as(tenant, *args):
    from django_tenants.utils import schema_context

    from tests.faults.tenants.tasks import report

    with schema_context(tenant):
        return report.delay(*args).id


def hold_as(tenant):
    """Return why the lease was refused, or else the schema that the block ran in."""
    from django.db import connection
    from django_tenants.utils import schema_context

    from maintenance import Deferred, hold

    try:
        with schema_context(tenant), hold("heavy", name="script"), connection.cursor() as cursor:
            cursor.execute("SELECT current_schema()")
            return cursor.fetchone()[0]
    except Deferred as refusal:
        return refusal.outcome.blocked_by


def test_tenants_share_leases(site):
    assert site.call(hold_as, "south") == "south"
    worker = site.worker()
    north = site.call(send_as, "north", "gate")
    site.wait_for_event("start", id=north)

    assert site.call(hold_as, "south") == REPORT
    assert [holder["task"] for holder in lease_status(site)["holders"]] == [REPORT]
    assert REPORT in site.manage("maintenance", "report").stdout
    assert "Cannot sweep" not in worker.log


def test_parked_call_runs_as_the_tenant_that_sent_it(site):
    worker = site.worker()
    north = site.call(send_as, "north", "gate")
    site.wait_for_event("start", id=north)
    south = site.call(send_as, "south")
    site.wait_for_state(south, "DEFERRED")
    assert not starts(site, south)

    site.open_gate("gate")

    assert site.result(north) == ["north", "north's row"]
    assert site.result(south) == ["south", "south's row"]
    assert_ran_once(site, south)
    assert "Traceback" not in worker.log
