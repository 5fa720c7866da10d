"""From format 1 (release 0.1) to format 2. Parked messages keep their bodies untouched."""

import json
from typing import Any

from django.db import migrations, models
from django.db.models import F, Max
from django.db.models.functions import Coalesce

from maintenance.models.base import ExactTextField, NameField
from maintenance.rules.digests import digest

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
_RUN_INDEXES = {
    "maintenance_run_task": "task ended_at result first started_at lease job_name shared",
    "maintenance_run_lease": "lease ended_at task started_at waiting_since result shared",
}
_SCHEDULE_FIELDS: dict[str, Any] = {
    "one_off": models.BooleanField(default=False),
    "row_id": models.BigIntegerField(null=True),
    "call_digest": models.CharField(max_length=32, default=""),
    "route_digest": models.CharField(max_length=32, default=""),
    "off_at": models.FloatField(null=True),
    "job_id": models.CharField(max_length=32, default=""),
    "job_kind": models.CharField(max_length=16, default=""),
    "job_name": NameField(default=""),
    "settled_at": models.FloatField(null=True),
    "first_due_at": models.FloatField(null=True),
    "due_by": models.FloatField(null=True),
}


def _add(model: str, **fields: Any) -> list[migrations.AddField]:
    """Columns that take no NULL. A default is only for the rows that exist."""
    return [migrations.AddField(model, n, f, preserve_default=False) for n, f in fields.items()]


def _table(name: str, /, **fields: Any) -> migrations.CreateModel:
    options = {"abstract": False, "default_permissions": ()}
    return migrations.CreateModel(name, list(fields.items()), options)


def _rows(apps: Any, editor: Any, model: str) -> Any:
    return apps.get_model("maintenance", model).objects.using(editor.connection.alias)


def _level_counters(apps: Any, editor: Any) -> None:
    """The formats hash leases to different rows, so each has to be above every fence given."""
    locks = _rows(apps, editor, "Lock")
    locks.update(counter=locks.aggregate(highest=Max("counter"))["highest"] or 0)


def _list_claims(apps: Any, editor: Any) -> None:
    """Their table is made anew, since its primary key has changed."""
    claims = _rows(apps, editor, "Claim")
    calls = _rows(apps, editor, "Call").filter(stage__in=("ready", "granted", "lapsed", "running"))
    claims.bulk_create(
        (
            claims.model(lease=lease, held_shared=False, call_id=call_id)
            for call_id, leases, outer in calls.values_list("id", "lease_set", "outer_leases")
            for lease in {*json.loads(leases)} - {*json.loads(outer)}
        ),
        batch_size=1000,
    )


def convert_calls(apps: Any, editor: Any) -> None:
    calls = _rows(apps, editor, "Call")
    for name, (_, default) in _DEFAULTS.items():
        calls.filter(**{name: None}).update(**{name: default})
    for values in list(calls.values(*_OPTIONS).distinct()):
        options = {new: values[old] or "" for old, new in _OPTIONS.items()}
        calls.filter(**values).update(options=json.dumps(options))

    for task, lease_set in list(calls.values_list("task", "lease_set").distinct()):
        job_id = digest(task, *json.loads(lease_set))
        calls.filter(task=task, lease_set=lease_set).update(job_id=job_id)
    calls.update(arrived_at=Coalesce("deferred_since", "joined_at", 0.0))
    _rows(apps, editor, "JobState").update(
        seen_at=Coalesce("failed_at", "refused_since", "succeeded_at", 0.0)
    )

    _level_counters(apps, editor)
    _list_claims(apps, editor)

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
    calls.filter(stage="backlog").update(position=-1, job_backlog="")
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
        # A new worker that started before this migration has written format 2 already.
        if "start_window" in spec:
            spec["window"] = spec.pop("start_window")
            tasks.filter(name=name).update(spec=json.dumps(spec))


def convert_alarms(apps: Any, editor: Any) -> None:
    """Format 1 kept the severities announced, so each state of those severities counts as told."""
    states = {"1": "overrunning paused", "2": "failing overdue starved", "3": "unknown"}
    alarms = _rows(apps, editor, "Alarm")
    alarms.update(task=F("id"))
    for told in list(alarms.values_list("told", flat=True).distinct()):
        alarms.filter(told=told).update(told=" ".join(states[severity] for severity in told))
    _rows(apps, editor, "Notice").filter(severity__gt=0).update(raised=1)


def convert_schedules(apps: Any, editor: Any) -> None:
    """Format 1 kept a digest of the timing, or an empty one for a disabled schedule."""
    states = _rows(apps, editor, "ScheduleState")
    states.filter(timing="").update(off_at=1.0)
    states.exclude(timing=None).update(timing="")


def revert_schedules(apps: Any, editor: Any) -> None:
    """Release 0.1 then counts from the last tick that arrived."""
    _rows(apps, editor, "ScheduleState").update(timing=None)


def _merge_jobs(apps: Any, editor: Any) -> None:
    """Release 0.1 has one state for each lease set, and a success there clears no other."""
    states = _rows(apps, editor, "JobState")
    merged: dict[str, Any] = {}
    for state in states.order_by(F("failed_at").desc(nulls_last=True)):
        state.id = digest(state.task, *json.loads(state.lease_set))
        kept = merged.setdefault(state.id, state)
        for name, pick in (("succeeded_at", max), ("refused_since", min)):
            moments = filter(None, (getattr(kept, name), getattr(state, name)))
            setattr(kept, name, pick(moments, default=None))
    states.all().delete()
    states.bulk_create(merged.values(), batch_size=1000)


def prepare_way_back(apps: Any, editor: Any) -> None:
    """The app refuses to migrate back while calls are parked, so only holds and leftovers go."""
    for model in ("Call", "Claim", "Message", "Alarm"):
        _rows(apps, editor, model).all().delete()
    _level_counters(apps, editor)
    tasks = _rows(apps, editor, "Task")
    for name, text in list(tasks.values_list("name", "spec")):
        spec = json.loads(text)
        if spec["fixed"] and not spec["leases"]:
            # Release 0.1 would miss every tick of a watched task, and call it overdue.
            tasks.filter(name=name).delete()
            _rows(apps, editor, "JobState").filter(task=name).delete()
            continue
        old = {key: spec[key] for key in ("max_wait", "leases", "fixed", "stale_after", "app")}
        tasks.filter(name=name).update(spec=json.dumps({**old, "start_window": spec["window"]}))
    _merge_jobs(apps, editor)


class Migration(migrations.Migration):
    dependencies = [("maintenance", "0001_initial")]

    operations = [
        migrations.RenameModel("Latch", "Lock"),
        migrations.RenameField("lock", "turn", "counter"),
        migrations.RenameModel("Standing", "JobState"),
        migrations.AlterModelOptions(
            "jobstate",
            {
                "default_permissions": (),
                "verbose_name": "job in trouble",
                "verbose_name_plural": "jobs in trouble",
            },
        ),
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
        migrations.AddField("call", "cancelled", models.BooleanField(null=True)),
        *(
            migrations.AddField("call", name, models.FloatField(null=True))
            for name in ("done", "total", "reported_at", "first_done", "first_reported_at")
        ),
        migrations.AddField(
            "action", "ticket", models.CharField(max_length=32, null=True, db_index=True)
        ),
        migrations.AlterModelOptions(
            "task",
            {
                "verbose_name": "guarded task",
                "default_permissions": ("view",),
                "permissions": (
                    ("run_task", "Can run a guarded task now"),
                    ("pause_task", "Can pause tasks and leases"),
                    ("resume_task", "Can resume tasks and leases"),
                    ("release_lease", "Can release a lease by force"),
                    ("forget_task", "Can forget a task"),
                    ("clear_alarm", "Can clear the alarms of jobs"),
                    ("cancel_call", "Can stop or drop a call"),
                ),
            },
        ),
        migrations.AddField("call", "position", models.FloatField(null=True)),
        migrations.AddField("call", "job_backlog", models.CharField(max_length=32, null=True)),
        migrations.AddField("call", "share", models.FloatField(null=True)),
        *_add(
            "call",
            priority=models.SmallIntegerField(default=0),
            newcomer=models.BooleanField(default=False),
            rate_gap_seconds=models.FloatField(default=0),
        ),
        migrations.AddIndex(
            "call",
            models.Index(
                fields=["backlog", "position", "sequence"], name="maintenance_call_backlog"
            ),
        ),
        migrations.AddIndex(
            "call", models.Index(fields=["job_backlog"], name="maintenance_call_job_backlog")
        ),
        migrations.AddField("deferral", "shares", models.TextField(default="[{}, {}]")),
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
        *_add(
            "call",
            job_id=models.CharField(max_length=32, default=""),
            job_kind=models.CharField(max_length=16, default="leases"),
            job_name=NameField(default=""),
            arrived_at=models.FloatField(default=0),
            failure=NameField(default=""),
        ),
        *_add(
            "run",
            job_id=models.CharField(max_length=32, default=""),
            job_name=NameField(default=""),
        ),
        migrations.AddField("run", "arrived_at", models.FloatField(null=True)),
        *_add(
            "jobstate",
            kind=models.CharField(max_length=16, default="format-1"),
            name=NameField(default=""),
        ),
        migrations.AddField("jobstate", "seen_at", models.FloatField(default=0)),
        migrations.AddField("jobstate", "retrying_since", models.FloatField(null=True)),
        migrations.AddIndex(
            "jobstate", models.Index(fields=["task", "kind"], name="maintenance_jobstate_kind")
        ),
        _table(
            "Failure",
            id=models.CharField(max_length=32, primary_key=True, serialize=False),
            kind=models.CharField(max_length=16),
            name=NameField(),
            task=NameField(),
            lease_set=models.TextField(),
            failed_at=models.FloatField(),
            failure=NameField(),
        ),
        _table(
            "DroppedTick",
            id=models.BigAutoField(
                auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
            ),
            task=NameField(),
            dropped_at=models.FloatField(db_index=True),
            replaced=models.BooleanField(),
        ),
        migrations.RenameField("alarm", "task", "id"),
        migrations.RemoveField("alarm", "version"),
        migrations.AlterField("alarm", "told", models.CharField(max_length=255)),
        *_add(
            "alarm",
            task=NameField(default=""),
            job_name=ExactTextField(default=""),
            cleared=models.BooleanField(default=False),
        ),
        *_add(
            "notice", alerts=models.IntegerField(default=1), raised=models.IntegerField(default=0)
        ),
        migrations.RunPython(
            convert_alarms, migrations.RunPython.noop, hints={"model_name": "alarm"}
        ),
        migrations.AlterField("call", "stage", models.CharField(max_length=16)),
        migrations.AddField("call", "suspended_until", models.FloatField(null=True)),
        _table("UnguardedTask", name=NameField(primary_key=True, serialize=False)),
        migrations.AlterModelOptions(
            "unguardedtask", {"default_permissions": (), "verbose_name": "unguarded schedule"}
        ),
        migrations.RenameModel("Schedule", "ScheduleState"),
        migrations.AlterField("schedulestate", "timing", models.TextField(null=True)),
        *(migrations.AddField("schedulestate", *field) for field in _SCHEDULE_FIELDS.items()),
        migrations.AddIndex(
            "schedulestate", models.Index(fields=["job_id"], name="maintenance_schedule_job")
        ),
        migrations.DeleteModel("Claim"),
        _table(
            "Claim",
            pk=models.CompositePrimaryKey(
                "lease",
                "held_shared",
                "call_id",
                blank=True,
                editable=False,
                primary_key=True,
                serialize=False,
            ),
            lease=NameField(),
            held_shared=models.BooleanField(),
            call_id=models.CharField(max_length=48),
        ),
        _table(
            "StartLog",
            lease=NameField(primary_key=True, serialize=False),
            entries=models.TextField(),
            matters_until=models.FloatField(),
        ),
        *_add("call", shared=models.TextField(default="[]")),
        migrations.AddField("call", "rated_leases", models.TextField(null=True)),
        migrations.AddField("call", "throttled_until", models.FloatField(null=True)),
        migrations.AddField("run", "shared", models.BooleanField(db_default=False)),
        *(migrations.RemoveIndex("run", name) for name in _RUN_INDEXES),
        *(
            migrations.AddIndex("run", models.Index(fields=fields.split(), name=name))
            for name, fields in _RUN_INDEXES.items()
        ),
        migrations.RunPython(
            convert_schedules, revert_schedules, hints={"model_name": "schedulestate"}
        ),
        migrations.RunPython(
            convert_calls, migrations.RunPython.noop, hints={"model_name": "call"}
        ),
        *(migrations.AlterField("call", name, field) for name, (field, _) in _DEFAULTS.items()),
        *(migrations.RemoveField("call", name) for name in (*_OPTIONS, "unobserved")),
        migrations.RunPython(
            migrations.RunPython.noop, prepare_way_back, hints={"model_name": "call"}
        ),
    ]
