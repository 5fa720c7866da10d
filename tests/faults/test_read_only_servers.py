"""A server that answers reads, but on which no task could start, is unknown."""

import uuid

import pytest
from django.db import connection

from tests.faults.servers import HOST, PostgreSQL
from tests.harness import Site

TASKS = "tests.faults.tasks"


def execute(*statements):
    with connection.cursor() as cursor:
        for sql in statements:
            cursor.execute(sql)


def check(site):
    done = site.manage("maintenance", "check", check=False)
    return done.returncode, done.stdout


def check_as(user):
    from tests.operator.command_tools import maintenance

    connection.ensure_connection()
    own = connection.settings_dict["USER"]
    connection.settings_dict["USER"] = user
    try:
        return tuple(maintenance("check"))
    finally:
        connection.settings_dict["USER"] = own


@pytest.mark.servers("redis-server")
def test_a_postgresql_replica(redis):
    with PostgreSQL() as server, Site(TASKS, database_url=server.url, broker_url=redis.url) as site:
        assert check(site)[0] == 0
        server.crash()
        signal = server.directory / "data/standby.signal"
        signal.touch(0o666)
        signal.chmod(0o666)
        server.start()
        assert check(site) == (3, "UNKNOWN: the database would refuse writes, as it is a replica\n")
        server.query("SELECT pg_promote()")
        assert check(site)[0] == 0


@pytest.mark.servers("redis-server", "mariadbd")
def test_a_read_only_mysql_server_unless_the_user_is_exempt(new_site, mysql, redis):
    site = new_site(TASKS, database_url=mysql.url, broker_url=redis.url)
    user = f"m_{uuid.uuid4().hex[:12]}"
    account = f"{user}@'{HOST}'"
    site.call(
        execute, f"CREATE USER {account}", f"GRANT ALL ON {site.database.name}.* TO {account}"
    )
    assert site.call(check_as, user)[0] == 0
    site.call(execute, "SET GLOBAL read_only = ON")
    try:
        code, out, _ = site.call(check_as, user)
        assert (code, "read_only is on" in out) == (3, True)
        assert check(site)[0] == 0
    finally:
        site.call(execute, "SET GLOBAL read_only = OFF")
