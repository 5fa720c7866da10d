"""Tools for the tests that edit django-celery-beat's tables. Import it after `importorskip`."""

from datetime import datetime

import pytest
from django.contrib import admin
from django.utils import timezone
from django_celery_beat.models import (
    ClockedSchedule,
    CrontabSchedule,
    IntervalSchedule,
    PeriodicTask,
)

from maintenance.beat import tracking
from maintenance.status.current import read_status

from .watched import moment

HOUR, DAY = 3600, 86400
NAME = "backup schedule"


def every(hours):
    return {"interval": IntervalSchedule.objects.create(every=hours, period="hours")}


def cron(minute, hour, zone="UTC", **fields):
    row = CrontabSchedule.objects.create(minute=minute, hour=hour, timezone=zone, **fields)
    return {"crontab": row}


def clocked(text):
    row = ClockedSchedule.objects.create(clocked_time=datetime.fromisoformat(text))
    return {"clocked": row, "one_off": True}


def add(name=NAME, **fields):
    return PeriodicTask.objects.create(name=name, **{"task": "backup", **fields})


def due():
    return read_status().task("backup").next_due_at


def about(text):
    return pytest.approx(moment(text), abs=60)


def admin_action(name, monkeypatch):
    model_admin = admin.site.get_model_admin(PeriodicTask)
    monkeypatch.setattr(model_admin, "message_user", lambda *args: None)
    getattr(model_admin, name)(None, PeriodicTask.objects.all())


def beat_sends(schedule):
    """As beat records it."""
    schedule.refresh_from_db()
    schedule.last_run_at, schedule.no_changes = timezone.now(), True
    schedule.save()
    schedule.no_changes = False


def runs_after_release(stage, holder):
    tracking.reconcile()
    holder.end()
    stage.work()
    return stage.runs.count("backup")


def edit(schedule, **fields):
    schedule.refresh_from_db()
    for name, value in fields.items():
        setattr(schedule, name, value)
    schedule.save()


def disable(schedule):
    edit(schedule, enabled=False)


def recreate(schedule, **fields):
    """As a deploy script does."""
    kept = ("name", "task", "args", "kwargs", "headers", "queue", "interval", "crontab")
    values = {name: getattr(schedule, name) for name in kept}
    if schedule.pk:
        schedule.delete()
    return PeriodicTask.objects.create(**values | fields)
