"""What a `Site` asks its shell to do."""

import io
import json
from datetime import timedelta

from celery import signature
from django.core.management import call_command
from django.utils import timezone


def send(canvas, options):
    return signature(canvas).apply_async(**options).id


def read_result(call_id):
    from tests.harness.inside.celery import app

    meta = app.backend.get_task_meta(call_id, cache=False)
    return meta["status"], meta["result"]


def revoke(call_id, options):
    from tests.harness.inside.celery import app

    app.control.revoke(call_id, **options)


def read_status():
    output = io.StringIO()
    call_command("maintenance", "status", "--format", "json", stdout=output)
    return json.loads(output.getvalue())


def read_streaks():
    from maintenance.models import Deferral

    return {row["task_name"]: row for row in Deferral.objects.values()}


def schedule(task, every, fields):
    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    if every < 60:
        interval = {"every": round(every * 1e6), "period": IntervalSchedule.MICROSECONDS}
    else:
        interval = {"every": every, "period": IntervalSchedule.SECONDS}
    as_json = {
        key: json.dumps(fields[key]) for key in fields.keys() & {"args", "kwargs", "headers"}
    }
    defaults = {"name": task, "last_run_at": timezone.now() - timedelta(seconds=every)}
    PeriodicTask.objects.create(
        task=task,
        interval=IntervalSchedule.objects.get_or_create(**interval)[0],
        **(defaults | fields | as_json),
    )
