"""A guarded dump holds its own hold and every call parked behind it, which then run."""

import subprocess
import time
from pathlib import Path

import pytest

from tests.faults.servers import HOST, UNPRIVILEGED, PostgreSQL, find_program
from tests.faults.steps import assert_ran_once, check_exit_code, park, recorded, starts
from tests.harness.databases import new_database

pytestmark = pytest.mark.servers("redis-server", "pg_dump", "mariadbd", "mariadb-dump")

SETTINGS = {"CELERY_IMPORTS": ["tests.faults.backup_tasks", "tests.faults.tasks"]}


def login(server):
    if isinstance(server, PostgreSQL):
        return [f"--host={HOST}", f"--port={server.port}", "--username=postgres"]
    return ["--no-defaults", f"--host={HOST}", f"--port={server.port}", "--user=root"]


def dump_command(server, name, file):
    if isinstance(server, PostgreSQL):
        return [find_program("pg_dump"), *login(server), "--format=custom", f"--file={file}", name]
    return [server.dump_program, *login(server), f"--result-file={file}", name]


def load(server, name, file):
    if isinstance(server, PostgreSQL):
        options = ["--clean", "--if-exists", f"--dbname={name}"]
        command = [find_program("pg_restore"), *login(server), *options]
    else:
        command = [find_program("mariadb"), *login(server), name]
    with Path(file).open("rb") as dump:
        subprocess.run(command, stdin=dump, check=True)


def _ask(*arguments):
    from tests.operator.command_tools import maintenance

    return maintenance(*arguments).out


def restored(site):
    return "RESTORED CALLS" in site.call(_ask, "restored")


def _park_a_call():
    """With no worker, which would take seconds to start."""
    from celery import signals
    from celery.worker.request import Request

    from tests.harness.inside.celery import app

    _ask("pause", "--all", "--for", "1h")
    app.send_task("waiter")
    with app.connection_for_read() as broker:
        message = broker.default_channel.basic_get(app.conf.task_default_queue, no_ack=True)
        request = Request(message, app=app)
        signals.task_received.send(sender=None, request=request)
        request.execute()


def move(site, server, name):
    """Point the site's next processes at another database."""
    site.settings["DATABASES"]["default"] |= {"PORT": server.port, "NAME": name}
    site._shell.process.kill()


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_guarded_dump_that_is_restored_over_its_database(make_site, request, kind):
    server = request.getfixturevalue(kind)
    site = make_site(database_url=server.url, settings=SETTINGS)
    name, file = site.database.name, site.directory / "dump"
    worker = site.worker()
    backup = site.send("backup", [dump_command(server, name, file)])
    site.wait_for_event("start", id=backup)
    calls = [park(site) for _ in range(3)]
    unwanted = park(site, "late")
    tick = park(site, "rival", headers={"periodic_task_name": "nightly"})
    site.open_gate("dump")
    for call in (*calls, unwanted, tick):
        assert_ran_once(site, call)
    last_fence = max(start["fence"] for start in site.witness.events("start"))
    # A wake that outlives the restore, for a call that the backup does not have.
    site.call(_ask, "pause", "--all", "--for", "1h")
    stale = park(site, "holder")
    worker.stop()
    site.call(_ask, "resume", "--all")

    load(server, name, file)

    site.wait_until(lambda: site.task_status("backup")["state"] == "new", "the hold to run out")
    assert site.task_status("waiter")["reason"] == "restored"
    assert check_exit_code(site) == 0
    site.worker()
    assert site.wait_for_event("start", id=tick, count=2)["fence"] > last_fence
    assert_ran_once(site, site.send("tracked"))
    assert [len(starts(site, call)) for call in (*calls, unwanted, stale)] == [1, 1, 1, 1, 0]
    assert recorded(site, backup) == ["ignored"]
    assert check_exit_code(site) == 0

    assert "Dropped 1 call" in site.call(_ask, "restored", "drop", "late")
    assert "Queued 3 calls" in site.call(_ask, "restored", "run")
    site.wait_for_event("end", id=calls[-1], count=2)
    site.wait_until(lambda: not site.streaks(), "the streaks to end")
    assert [len(starts(site, call)) for call in (*calls, unwanted)] == [2, 2, 2, 1]


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_restart_is_no_restore_but_a_new_database_is(make_site, request, kind):
    server = request.getfixturevalue(kind)
    site = make_site(database_url=server.url)
    site.call(_park_a_call)
    server.crash()
    server.start()
    assert not restored(site)

    file, copy = site.directory / "dump", new_database(server.url)
    subprocess.run(dump_command(server, site.database.name, file), check=True)
    copy.create()
    load(server, copy.name, file)
    move(site, server, copy.name)
    assert restored(site)


def test_each_restore_into_a_fresh_server_shows(make_site, postgresql):
    """Fresh servers give the same tables the same object ids."""
    site = make_site()
    site.call(_park_a_call)
    file = site.directory / "dump"
    subprocess.run(dump_command(postgresql, site.database.name, file), check=True)
    for _ in range(2):
        with PostgreSQL() as fresh:
            load(fresh, "postgres", file)
            move(site, fresh, "postgres")
            assert restored(site)
            site.call(_ask, "restored", "run")
            subprocess.run(dump_command(fresh, "postgres", file), check=True)


class Standby(PostgreSQL):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        command = [find_program("pg_basebackup"), *login(self.primary), *options]
        subprocess.run(command, check=True, cwd=self.directory, **UNPRIVILEGED)


def test_a_failover_on_postgresql_is_no_restore(make_site, postgresql):
    site = make_site()
    with Standby(postgresql) as standby:
        site.call(_park_a_call)
        name = site.database.name
        parked = "SELECT 1 FROM maintenance_call"
        site.wait_until(lambda: standby.query(parked, database=name), "the standby to catch up")
        standby.query("SELECT pg_promote()")
        move(site, standby, name)
        assert not restored(site)
        assert site.task_status("waiter")["waiting_calls"] == 1


def test_a_failover_on_mysql_is_no_restore(make_site, mysql):
    """A replica makes its own tables, and then receives each change of their rows."""
    site = make_site(database_url=mysql.url)
    replica = new_database(mysql.url)
    replica.create(site.database)
    created_at = int(time.time())
    site.wait_until(lambda: time.time() > created_at + 1, "the next second")
    site.call(_park_a_call)
    with replica.cursor() as cursor:
        cursor.execute(f"SHOW TABLES FROM {replica.name} LIKE 'maintenance%'")
        for (table,) in cursor.fetchall():
            source = f"SELECT * FROM {site.database.name}.{table}"
            cursor.execute(f"REPLACE INTO {replica.name}.{table} {source}")
    move(site, mysql, replica.name)
    assert not restored(site)
    assert site.task_status("waiter")["waiting_calls"] == 1
