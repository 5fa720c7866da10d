"""Beat's tables may be older than MySQL's support for emoji."""

import pytest
from django.db import connection

from tests.contract.stage import state

beat = pytest.importorskip("django_celery_beat.models")


def convert_beats_table(charset):
    table = beat.PeriodicTask._meta.db_table
    connection.cursor().execute(f"ALTER TABLE {table} CONVERT TO CHARACTER SET {charset}")


@pytest.mark.skipif(connection.vendor != "mysql", reason="For another database.")
def test_an_emoji_in_one_tasks_name_does_not_make_every_task_unknown(stage):
    names = ["backup", "backup \N{FLOPPY DISK}"]
    convert_beats_table("utf8mb3")
    try:
        for name in names:
            stage.call(stage.task(name))
        assert [state(name) for name in names] == ["ok", "ok"]
    finally:
        convert_beats_table("utf8mb4")
