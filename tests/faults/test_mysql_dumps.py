"""A stock dump read-locks every table, ours too, so it blocks renewals and takeovers alike."""

import signal
import sys
import time
from contextlib import contextmanager

import pytest

from tests.faults.proxy import Proxy
from tests.faults.servers import HOST
from tests.faults.steps import (
    assert_ran_once,
    finish,
    let_pass,
    park,
    recorded,
    start_holder,
    starts,
    wait_for_renewal,
)

pytestmark = pytest.mark.servers("redis-server", "mariadbd", "mariadb-dump")

TTL = 3
READ_TIMEOUT = 15
#: What a busy machine may add to an expiry.
SLACK = 8


@pytest.fixture
def site(make_site, mysql):
    settings = {"CELERY_IMPORTS": ["tests.faults.dump_tasks"]}
    site = make_site(ttl=TTL, database_url=mysql.url, settings=settings)
    # More output than a pipe can take.
    query(site, f"CREATE TABLE {site.database.name}.filler AS SELECT REPEAT('x', 500000) AS x")
    return site


@pytest.fixture
def dump_command(site, mysql):
    login = ["--no-defaults", f"--host={HOST}", f"--port={mysql.port}", "--user=root"]
    return [mysql.dump_program, *login, site.database.name]


def query(site, sql, *params):
    with site.database.cursor() as cursor:
        cursor.execute(sql, params or None)
        return cursor.fetchall()


def secondary_connection(site):
    [[token]] = query(
        site, f"SELECT token FROM {site.database.name}.maintenance_call WHERE stage = 'running'"
    )
    return lambda: query(site, "SELECT IS_USED_LOCK(%s)", f"maintenance-hold-{token}")[0][0]


@contextmanager
def tables_locked(site):
    """As by a dump that somebody else runs."""
    with site.database.cursor() as cursor:
        cursor.execute(f"USE {site.database.name}")
        cursor.execute("SHOW TABLES")
        cursor.execute("LOCK TABLES " + ", ".join(f"{name} READ" for (name,) in cursor.fetchall()))
        yield


def end_backup(site, waiter):
    """End the dump, and give a takeover time to happen before the backup itself ends."""
    site.open_gate("dump may end")
    site.wait_for_event("dumped")
    let_pass(TTL)
    site.open_gate("backup may end")
    site.wait_for_state(waiter, "SUCCESS")
    [start] = starts(site, waiter)
    assert site.wait_for_event("backed up")["at"] < start["at"]


@pytest.mark.parametrize(
    ("pool", "seconds", "options"),
    [
        ("prefork", READ_TIMEOUT + TTL, []),
        ("threads", 2 * TTL, ["--lock-all-tables"]),
        ("gevent", 2 * TTL, []),
    ],
)
def test_guarded_dump_outlasts_the_ttl(site, dump_command, pool, seconds, options):
    site.worker(pool=pool, concurrency=1, queues=["backups"], wait=False)
    site.worker(concurrency=3)
    first = start_holder(site, queue=site.queue("backups"))
    backup = site.send("backup", [dump_command + options], queue=site.queue("backups"))
    bystander = start_holder(site, "rival", lease="other")
    finish(site, first)
    site.wait_for_event("dumping")

    waiter = site.send("waiter")
    unrelated = site.send("waiter", kwargs={"lease": "free"})
    let_pass(seconds)
    end_backup(site, waiter)

    assert site.result(backup) == "done"
    assert recorded(site, backup) == ["succeeded"]
    assert_ran_once(site, unrelated)
    finish(site, bystander)


def test_dump_under_maintenance_run_outlasts_the_ttl(site, dump_command):
    site.worker()
    program = [sys.executable, "-m", "tests.faults.dump", *dump_command]
    run = site.spawn("run", ["-m", "django", "maintenance", "run", "--lease=heavy", "--", *program])
    site.wait_for_event("dumping")

    waiter = site.send("waiter")
    let_pass(2 * TTL)
    end_backup(site, waiter)

    assert run.wait() == 0


def test_waiter_that_gets_in_before_the_renewal_does_not_take_over(site):
    site.worker()
    holder, waiter = start_holder(site), park(site)
    table = f"{site.database.name}.maintenance_call"

    # Fail the renewals alone, so that the waiter wins the race every time.
    query(
        site,
        f"CREATE TRIGGER {site.database.name}.refuse BEFORE UPDATE ON {table} FOR EACH ROW "
        "IF NEW.stage = 'running' AND NEW.held_until > OLD.held_until "
        "THEN SIGNAL SQLSTATE '45000'; END IF",
    )
    let_pass(2 * TTL)
    assert not starts(site, waiter)
    assert site.task_status("holder")["state"] == "running"
    query(site, f"DROP TRIGGER {site.database.name}.refuse")

    finish(site, holder)
    assert_ran_once(site, waiter, after=holder)


def test_call_that_waited_for_the_locks_longer_than_its_ttl_keeps_its_lease(site):
    site.worker(pool="threads", concurrency=2)
    earlier = start_holder(site, lease="other")

    with tables_locked(site):
        call = site.send("waiter", ["gate"])
        site.wait_for_event("arrived", id=call)
        let_pass(2 * TTL)

    site.wait_for_event("start", id=call)
    let_pass(TTL)
    site.open_gate("gate")
    assert site.result(call) == "done"
    finish(site, earlier)


def test_named_lock_is_held_only_around_late_renewals(site):
    site.worker()
    holder = start_holder(site)
    owner = secondary_connection(site)
    wait_for_renewal(site)
    assert owner() is None

    with tables_locked(site):
        site.wait_until(owner, "the named lock")

    site.wait_until(lambda: owner() is None, "the named lock's release")
    finish(site, holder)


@pytest.mark.parametrize("fault", ["cut off", "frozen", "killed"])
def test_holder_that_fails_during_a_dump_loses_its_lease(site, mysql, fault):
    with Proxy(mysql.port) as proxy:
        database = {"default": site.database.settings | {"PORT": proxy.port}}
        worker = site.worker(queues=["other"], settings={"DATABASES": database})
        site.worker()
        holder, waiter = start_holder(site, queue=site.queue("other")), park(site)
        owner = secondary_connection(site)

        with tables_locked(site):
            site.wait_until(owner, "the named lock")
            let_pass(TTL)
            assert not site.witness.events("end", id=holder.id)
            if fault == "cut off":
                proxy.cut_off()
            else:
                worker.signal_group(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
            failed_at = time.time()

        started_at = site.wait_for_event("start", id=waiter)["at"]
        assert started_at < failed_at + TTL + SLACK
        if fault == "frozen":
            worker.signal_group(signal.SIGCONT)
        if fault != "killed":
            end = site.wait_for_event("end", id=holder.id)
            assert end["how"] == "LeaseLost"
            assert fault == "frozen" or end["at"] < started_at


def test_holder_stops_at_once_when_its_named_lock_is_gone(site):
    site.worker()
    holder = start_holder(site)
    owner = secondary_connection(site)

    with tables_locked(site):
        connection = site.wait_until(owner, "the named lock")
        let_pass(TTL)
        query(site, f"KILL {connection}")
        assert site.wait_for_event("end", id=holder.id)["how"] == "LeaseLost"


def test_named_lock_on_a_demoted_primary_does_not_keep_the_holder_going(site):
    site.worker()
    holder = start_holder(site)

    query(site, "SET GLOBAL read_only = ON")
    try:
        # Root may write all the same, so the locks stand in for the refusal that others would get.
        with tables_locked(site):
            assert site.wait_for_event("end", id=holder.id)["how"] == "LeaseLost"
    finally:
        query(site, "SET GLOBAL read_only = OFF")


def test_forced_release_is_noticed_beside_a_named_lock(site):
    site.worker()
    holder, waiter = start_holder(site), park(site)
    owner = secondary_connection(site)
    with tables_locked(site):
        site.wait_until(owner, "the named lock")
        let_pass(TTL)

    site.manage("maintenance", "release", "heavy", "--force", f"--fence={holder.fence}")

    assert site.wait_for_event("end", id=holder.id)["how"] == "LeaseLost"
    assert_ran_once(site, waiter)
