"""What the status reads must not grow with history."""

import pytest
from django.db import connection

from maintenance.models import Run, Task
from maintenance.status.current import read_status
from maintenance.store import database

pytestmark = pytest.mark.skipif(connection.vendor != "mysql", reason="For another database.")


def rows_read():
    counters = database.status.select("SHOW SESSION STATUS LIKE %s", "Handler_read%")
    return sum(int(count) for _, count in counters)


def test_the_last_success_is_found_without_reading_earlier_runs(stage):
    stage.call(stage.task("backup"))
    Task.objects.update(last_success_at=2500)
    Run.objects.all().delete()

    def cost_after(ends):
        Run.objects.bulk_create(
            Run(
                task="backup", first=True, fence=1, pid=1, started_at=end - 1, ended_at=end,
                result="succeeded",
            )
            for end in ends
        )  # fmt: skip
        with database.status.kept_open():
            before = rows_read()
            assert read_status().task("backup").facts.last_success_at == 3000
            return rows_read() - before

    few = cost_after(range(2900, 3001))
    assert cost_after(range(1000, 2900)) < few + 100
