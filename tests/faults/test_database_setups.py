"""Ways of deploying the database that break other locks."""

import sqlite3
from contextlib import closing

import pytest

from tests.faults.servers import PgBouncer
from tests.faults.steps import (
    assert_lease_outlasts,
    assert_ran_once,
    check_exit_code,
    finish,
    let_pass,
    park,
    recorded,
    start_holder,
    starts,
)

pytestmark = pytest.mark.servers("redis-server")

TTL = 2


@pytest.mark.servers("pgbouncer")
def test_pgbouncer_in_transaction_mode(make_site, postgresql):
    with PgBouncer(postgresql) as bouncer:
        options = {"PORT": bouncer.port, "DISABLE_SERVER_SIDE_CURSORS": True}
        site = make_site(ttl=TTL, database_options=options)
        site.worker(concurrency=4)

        assert_lease_outlasts(site, 2 * TTL, "transactional")
        calls = [site.send("waiter") for _ in range(20)]
        for call in calls:
            assert_ran_once(site, call)

        turns = [
            entry["event"] for entry in site.witness.events() if "fence" in entry or "how" in entry
        ]
        assert turns == ["start", "end"] * 22
        # The next client of each server connection must find it as the server made it.
        assert {site.call(read_timeouts) for _ in range(6)} == {("0", "0")}


def read_timeouts():
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT current_setting('lock_timeout'),"
            " current_setting('idle_in_transaction_session_timeout')"
        )
        return cursor.fetchone()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_body_that_takes_all_of_a_psycopg_pool_keeps_its_lease(make_site, pool):
    options = {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
    site = make_site(ttl=TTL, database_options=options)
    site.worker(pool=pool)

    assert_lease_outlasts(site, 2 * TTL, "transactional")


SESSION_STATE = {
    "postgresql": (
        "SELECT name, setting FROM pg_settings "
        "UNION SELECT name, statement FROM pg_prepared_statements"
    ),
    "mysql": (
        "SELECT @@wait_timeout, @@lock_wait_timeout, @@innodb_lock_wait_timeout, @@autocommit, "
        "@@character_set_client"
    ),
}


@pytest.fixture(params=["postgresql", pytest.param("mysql", marks=pytest.mark.servers("mariadbd"))])
def pooled_site(request, make_site):
    """A site whose ENGINE pools a single connection."""
    options = {
        "ENGINE": f"dj_db_conn_pool.backends.{request.param}",
        "POOL_OPTIONS": {"POOL_SIZE": 1, "MAX_OVERFLOW": 0, "TIMEOUT": 10},
    }
    url = request.getfixturevalue(request.param).url
    return make_site(ttl=TTL, database_url=url, database_options=options)


def test_pooling_engine_never_gets_our_session_settings(pooled_site):
    before = pooled_site.call(read_session_state)
    pooled_site.call(use_leases_as_a_worker_does)
    assert pooled_site.call(read_session_state) == before


def read_session_state():
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute(SESSION_STATE[connection.vendor])
        return set(cursor.fetchall())


def use_leases_as_a_worker_does():
    from maintenance import hold
    from maintenance.store import database

    database.main.keep_open = True
    for _ in range(12):
        with hold("heavy"):
            pass
    database.main.close()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_pooling_engine_keeps_its_only_connection_for_the_body(pooled_site, pool):
    pooled_site.worker(pool=pool)

    assert_lease_outlasts(pooled_site, 2 * TTL, "transactional")


def test_sweeper_leaves_no_connection_in_the_pool_for_forked_processes_to_share(pooled_site):
    site = pooled_site
    imports = {"CELERY_IMPORTS": ["tests.faults.pool_tasks"]}
    site.worker(args=["--max-tasks-per-child=1"], settings=imports)
    site.wait_until(lambda: site.call(has_pruned), "the sweeper to use the ORM")

    calls = [site.send("connection_id") for _ in range(6)]

    ids = [site.result(call) for call in calls]
    assert all(isinstance(each, int) for each in ids)
    assert len(set(ids)) == len(ids)


def has_pruned():
    from maintenance.models import PeriodicStep

    return PeriodicStep.objects.filter(name="prune").exists()


def test_leases_on_an_alias_of_their_own(make_site, postgresql):
    site, project = make_site(ttl=TTL, maintenance={"DATABASE": "leases"}), make_site()
    site.settings["DATABASES"] = {
        "default": project.database.settings,
        "leases": site.database.settings,
    }
    site.worker()

    assert_lease_outlasts(site, 2 * TTL, "transactional")

    for table in ("maintenance_run", "maintenance_task", "maintenance_periodicstep"):
        count = f"SELECT count(*) FROM {table}"
        assert postgresql.query(count, database=site.database.name) != [(0,)]
        assert postgresql.query(count, database=project.database.name) == [(0,)]


def test_worker_deployed_before_migrate_runs_its_calls_afterwards(make_site):
    site = make_site(migrate=False)
    worker = site.worker(concurrency=1)
    call = park(site)
    assert site.info(call)["reason"] == "store-unavailable"
    assert check_exit_code(site) == 3
    assert not starts(site, call)

    site.manage("migrate")

    assert_ran_once(site, call)
    assert site.task_status("waiter")["state"] == "ok"
    assert "Traceback" not in worker.log


def test_sqlite_vacuum_longer_than_the_ttl_keeps_its_lease(make_site):
    site = make_site(ttl=TTL, database_url="sqlite://")
    site.worker()
    holder, waiter = start_holder(site, "vacuum"), park(site)

    site.open_gate("vacuum may begin")
    site.wait_for_event("vacuuming")
    let_pass(3 * TTL)
    with (
        closing(sqlite3.connect(site.database.path, timeout=0)) as database,
        pytest.raises(sqlite3.OperationalError, match="locked"),
    ):
        database.execute("BEGIN IMMEDIATE")

    finish(site, holder)
    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["succeeded"]
