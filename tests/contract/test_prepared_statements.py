"""A worker on PostgreSQL keeps its query plans, including those it made on empty tables."""

import pytest
from django.db import connection

from maintenance import hold
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.store import database

pytestmark = pytest.mark.skipif(connection.vendor != "postgresql", reason="PostgreSQL only")

BACKLOG = 400


def rows_read():
    if connection.pg_version < 150000:
        pytest.skip("Needs pg_stat_force_next_flush().")
    # The server publishes a connection's counters between its statements.
    database.main.run(lambda session: session.select("SELECT pg_stat_force_next_flush()"))
    sql = "SELECT SUM(seq_tup_read + COALESCE(idx_tup_fetch, 0)) FROM pg_stat_user_tables"
    return database.main.run(lambda session: session.select(sql))[0][0]


def test_plans_made_on_empty_tables_read_few_rows_of_full_ones(stage):
    task, other = stage.task("task"), stage.task("other", lease="other")

    def hand_over():
        with hold("heavy", lease_ttl=3600):
            stage.call(task)
            stage.tick(task)
        stage.work()

    with database.main.kept_open():
        # After a vacuum the planner knows that the tables are empty, instead of guessing.
        connection.cursor().execute("VACUUM ANALYZE")
        for _ in range(10):
            hand_over()
        before = rows_read()
        hand_over()
        when_empty = rows_read() - before

        with hold("other", lease_ttl=3600):
            for _ in range(BACKLOG):
                stage.call(other)
            before = rows_read()
            hand_over()
            assert rows_read() - before < when_empty + BACKLOG // 10


def copy_last_call(times):
    connection.cursor().execute(
        "INSERT INTO maintenance_call SELECT copy.* FROM generate_series(1, %(times)s) n, "
        "(SELECT c FROM maintenance_call c WHERE backlog > '' ORDER BY sequence DESC LIMIT 1) l, "
        "jsonb_populate_record(l.c, jsonb_build_object("
        "'id', n || ':0', 'position', 1e12, 'job_backlog', n)) copy;"
        "UPDATE maintenance_deferral SET waiting = waiting + %(times)s",
        {"times": times},
    )


@pytest.mark.parametrize("options", [{}, {"key": "{number}"}, {"lease": "tenant-{number}"}])
def test_a_backlog_that_the_planner_has_no_statistics_on_is_not_read_at_each_turn(stage, options):
    task = stage.task("task", lambda number: None, **options)
    actions.pause(Scope.ALL, "", 3600, actions.operator("ops"))
    with database.main.kept_open():
        for number in range(60):
            stage.call(task, number)
    actions.resume(Scope.ALL, "", actions.operator("ops"))
    copy_last_call(20_000)

    def turns(count):
        before = rows_read()
        for _ in range(count):
            stage.execute(stage.messages()[:1])
        return (rows_read() - before) / count

    with database.main.kept_open():
        turns(20)  # until the statements are prepared
        assert turns(10) < 200
    assert len(stage.runs) == 30
