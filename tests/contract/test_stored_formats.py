"""What a released version stored must open whole in every later one. Never regenerate the files."""

import json
from pathlib import Path

from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from maintenance import current_hold
from maintenance.status.current import read_status

from .stage import state, streak


def restore(file_name, migration):
    """Load rows into the tables as that migration left them, then migrate on."""
    call_command("migrate", "maintenance", migration, verbosity=0)
    models = MigrationLoader(connection).project_state(("maintenance", migration)).apps
    rows = json.loads(Path(__file__).with_name(file_name).read_text())
    for row in rows:
        model = models.get_model(row["model"])
        values = {
            name: model._meta.get_field(name).to_python(v) for name, v in row["fields"].items()
        }
        key = None if model._meta.auto_field else row["pk"]
        model(pk=key, **values).save(force_insert=True)
    call_command("migrate", "maintenance", verbosity=0)
    return rows


def test_calls_parked_by_version_0_1_run_with_their_arguments_canvas_and_cursor(new_stage):
    stage = new_stage(name="stored")
    rows = restore("stored_by_0_1.json", "0001_initial")
    stage.task("sync", lambda tenant: [tenant, current_hold().cursor], lease="tenant-{tenant}")
    backup = stage.task("backup", lambda kind, level: [kind, level, backup.request.headers])
    stage.task("after", lambda previous: previous, lease="other")
    assert (streak("backup").blocked_by, streak("sync").reason) == ("reindex", "replica-lag")

    stored_at = max(row["fields"].get("latest", 0) for row in rows)
    stage.pass_time(stored_at + 61 - read_status().now)
    stage.work("stored")
    stage.work()

    assert stage.app.AsyncResult("resumed").get() == [3, {"page": 7}]
    assert stage.app.AsyncResult("next").get() == ["full", 9, {"tenant": "a"}]
    assert [state(name) for name in ("backup", "sync", "reindex")] == ["ok", "ok", "failing"]
