"""A database that would refuse our writes is unknown."""

import os
import uuid
from contextlib import contextmanager

import pytest
from django.db import connection

from maintenance.store import database
from tests.contract.stage import state

from .command_tools import maintenance


def only_on(*vendors):
    return pytest.mark.skipif(connection.vendor not in vendors, reason="For another database.")


@contextmanager
def connecting_with(**changes):
    """Only our own connections change. Django's is open already."""
    connection.ensure_connection()
    before = dict(connection.settings_dict)
    connection.settings_dict.update(changes)
    try:
        yield
    finally:
        connection.settings_dict.update(before)
        database.status.close()


def execute(*statements):
    with connection.cursor() as cursor:
        for sql in statements:
            cursor.execute(sql)


def assert_unknown(cause):
    check = maintenance("check")
    assert (check.code, state("backup")) == (3, "unknown")
    assert cause in check.out
    assert cause in maintenance("status").out
    assert maintenance("report").code == 0


@pytest.fixture(autouse=True)
def _healthy(stage):
    stage.call(stage.task("backup"))
    assert state("backup") == "ok"


def test_read_only_by_default():
    options = {
        "postgresql": {"options": "-c default_transaction_read_only=on"},
        "mysql": {"init_command": "SET SESSION TRANSACTION READ ONLY"},
        "sqlite": {"init_command": "PRAGMA query_only = ON"},
    }
    with connecting_with(OPTIONS=options[connection.vendor]):
        assert_unknown("would refuse writes")


@only_on("sqlite")
def test_a_file_that_is_opened_read_only():
    with connecting_with(NAME=f"file:{connection.settings_dict['NAME']}?mode=ro"):
        assert_unknown("opened read-only")


@only_on("sqlite")
@pytest.mark.parametrize("what", ["file", "folder"])
def test_a_file_that_may_not_be_written(monkeypatch, what):
    # Permission bits would not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda path, _: os.path.isdir(path) == (what == "file"))  # noqa: PTH112
    assert_unknown(f"{what} is read-only")


@only_on("postgresql")
@pytest.mark.parametrize("verb", ["INSERT", "UPDATE", "DELETE"])
def test_a_missing_grant_on_postgresql(verb):
    role = f"maintenance_{uuid.uuid4().hex[:12]}"
    execute(f"CREATE ROLE {role}", f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    try:
        with connecting_with(OPTIONS={"options": f"-c role={role}"}):
            assert state("backup") == "ok"
            execute(f"REVOKE {verb} ON maintenance_claim FROM {role}")
            assert_unknown("may not write to maintenance_claim")
    finally:
        execute(f"DROP OWNED BY {role}", f"DROP ROLE {role}")


@only_on("mysql")
@pytest.mark.parametrize("verb", ["INSERT", "UPDATE", "DELETE"])
def test_a_missing_grant_on_mysql(verb):
    user, tables = f"m_{uuid.uuid4().hex[:12]}", f"{connection.settings_dict['NAME']}.*"
    account = f"{user}@'127.0.0.1'"
    execute(f"CREATE USER {account}", f"GRANT ALL ON {tables} TO {account}")
    try:
        with connecting_with(USER=user, PASSWORD=""):
            assert state("backup") == "ok"
            execute(f"REVOKE {verb} ON {tables} FROM {account}")
            assert_unknown("this user may not")
    finally:
        execute(f"DROP USER {account}")
