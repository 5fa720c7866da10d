"""From format 1 (release 0.1) to format 2. Parked messages keep their bodies untouched."""

import json
from typing import Any

from django.db import migrations, models
from django.db.models import F

from maintenance.models.base import NameField

_QUEUED = ("ready", "backlog", "granted", "lapsed", "asleep", "expired")
_HOLD = (
    "host",
    "pid",
    "worker",
    "started_at",
    "held_until",
    "checkpoint_at",
    "rerun",
    "has_standby",
)
#: Format 1 stored NULL for each of these values.
_DEFAULTS: dict[str, tuple[Any, object]] = {
    "kind": (models.CharField(max_length=8), "call"),
    "token": (models.CharField(max_length=32), ""),
    "has_message": (models.BooleanField(), False),
    "yielded": (models.BooleanField(), False),
    "task_id": (NameField(), ""),
    "app": (NameField(), ""),
    "queue": (NameField(), ""),
    "schedule": (NameField(), ""),
    "twin": (models.CharField(max_length=32), ""),
    "outer_leases": (models.TextField(), "[]"),
    "wakes": (models.IntegerField(), 0),
    "grant_seconds": (models.FloatField(), 0),
}
_OPTIONS = {
    "max_wait": "max_wait",
    "max_hold": "max_hold",
    "lease_ttl": "lease_ttl",
    "start_window": "window",
}


def _rows(apps: Any, editor: Any, model: str) -> Any:
    return apps.get_model("maintenance", model).objects.using(editor.connection.alias)


def convert_calls(apps: Any, editor: Any) -> None:
    calls = _rows(apps, editor, "Call")
    for name, (_, default) in _DEFAULTS.items():
        calls.filter(**{name: None}).update(**{name: default})
    for values in list(calls.values(*_OPTIONS).distinct()):
        options = {new: values[old] or "" for old, new in _OPTIONS.items()}
        calls.filter(**values).update(options=json.dumps(options))

    running = calls.filter(stage="running")
    for name, default in {
        "host": "",
        "pid": 0,
        "worker": "",
        "rerun": False,
        "has_standby": False,
    }.items():
        running.filter(**{name: None}).update(**{name: default})
    running.update(fence=F("sequence"), from_backup=False)
    calls.filter(stage="granted").update(granted_until=F("held_until"))
    calls.filter(stage="dropped").update(cause=F("reason"))
    calls.filter(stage="shadow").update(stage="standby")
    calls.exclude(stage="running").update(**dict.fromkeys(_HOLD))
    calls.exclude(stage="asleep").update(reason=None)
    calls.exclude(stage__in=_QUEUED).update(joined_at=None, sequence=None)
    calls.filter(deferred_since=None).update(waiting_since=None)

    tasks = _rows(apps, editor, "Task")
    for name, text in list(tasks.values_list("name", "spec")):
        spec = json.loads(text)
        spec["window"] = spec.pop("start_window")
        tasks.filter(name=name).update(spec=json.dumps(spec))


def prepare_way_back(apps: Any, editor: Any) -> None:
    """The app refuses to migrate back while calls are parked, so only holds and leftovers go."""
    for model in ("Call", "Claim", "Message"):
        _rows(apps, editor, model).all().delete()
    tasks = _rows(apps, editor, "Task")
    for name, text in list(tasks.values_list("name", "spec")):
        spec = json.loads(text)
        old = {key: spec[key] for key in ("max_wait", "leases", "fixed", "stale_after", "app")}
        tasks.filter(name=name).update(spec=json.dumps({**old, "start_window": spec["window"]}))


class Migration(migrations.Migration):
    dependencies = [("maintenance", "0001_initial")]

    operations = [
        migrations.RenameModel("Latch", "Lock"),
        migrations.RenameField("lock", "turn", "counter"),
        migrations.RenameModel("Standing", "JobState"),
        migrations.RenameIndex(
            "jobstate", "maintenance_jobstate_task", "maintenance_standing_task"
        ),
        migrations.RenameModel("Chore", "PeriodicStep"),
        migrations.RenameField("cursor", "job", "cursor_key"),
        migrations.AddField(
            "pause", "token", models.CharField(max_length=32, default=""), preserve_default=False
        ),
        migrations.AddField(
            "message", "metadata", models.TextField(default=""), preserve_default=False
        ),
        migrations.RemoveField("message", "serializer"),
        migrations.CreateModel(
            "Installation",
            [
                ("id", models.SmallIntegerField(primary_key=True, serialize=False)),
                ("table_identity", NameField()),
                ("seen_at", models.FloatField()),
            ],
            {"abstract": False, "default_permissions": ()},
        ),
        migrations.RemoveIndex("call", "maintenance_call_lane"),
        migrations.RenameField("call", "lane", "backlog"),
        migrations.RenameField("call", "turn", "sequence"),
        migrations.RenameField("call", "not_before", "asleep_until"),
        migrations.RenameField("call", "shadowed", "has_standby"),
        migrations.AddIndex(
            "call", models.Index(fields=["backlog", "sequence"], name="maintenance_call_backlog")
        ),
        migrations.AddField(
            "call", "options", models.TextField(default=""), preserve_default=False
        ),
        migrations.AddField(
            "call", "own_pauses", models.TextField(default="[]"), preserve_default=False
        ),
        migrations.AddField("call", "granted_until", models.FloatField(null=True)),
        migrations.AddField("call", "cause", NameField(max_length=255, null=True)),
        migrations.AddField("call", "fence", models.BigIntegerField(null=True)),
        migrations.AddField("call", "from_backup", models.BooleanField(null=True)),
        migrations.RunPython(
            convert_calls, migrations.RunPython.noop, hints={"model_name": "call"}
        ),
        *(migrations.AlterField("call", name, field) for name, (field, _) in _DEFAULTS.items()),
        *(migrations.RemoveField("call", name) for name in (*_OPTIONS, "unobserved")),
        migrations.RunPython(
            migrations.RunPython.noop, prepare_way_back, hints={"model_name": "call"}
        ),
    ]
