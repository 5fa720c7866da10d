"""A worker on PostgreSQL keeps its query plans, including those it made on empty tables."""

import pytest
from django.db import connection

from maintenance import hold
from maintenance.store import database

pytestmark = pytest.mark.skipif(connection.vendor != "postgresql", reason="PostgreSQL only")

BACKLOG = 400


def rows_read():
    # The server publishes a connection's counters between its statements.
    database.main.run(lambda session: session.select("SELECT pg_stat_force_next_flush()"))
    sql = "SELECT SUM(seq_tup_read + COALESCE(idx_tup_fetch, 0)) FROM pg_stat_user_tables"
    return database.main.run(lambda session: session.select(sql))[0][0]


def test_plans_made_on_empty_tables_read_few_rows_of_full_ones(stage):
    if connection.pg_version < 150000:
        pytest.skip("Needs pg_stat_force_next_flush().")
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
