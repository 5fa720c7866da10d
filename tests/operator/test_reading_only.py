"""Looking at the status writes nothing, and lateness shows all the same."""

import pytest
from django.apps import apps
from django.contrib import admin
from django.core.management import call_command
from django.db.migrations.recorder import MigrationRecorder
from django.urls import path
from django.utils import timezone

from maintenance.alerts import review
from maintenance.metrics import MetricsView
from maintenance.models import Alarm
from maintenance.sweeper import periodic
from maintenance.values import model_datetime
from tests.contract.stage import state

from .admin_pages import url
from .command_tools import maintenance
from .watched import now

pytest.importorskip("django_celery_beat")

from django_celery_beat.models import IntervalSchedule, PeriodicTask

HOUR, DAY = 3600, 86400
urlpatterns = [
    path("admin/", admin.site.urls),
    path("metrics", MetricsView.as_view(permission="maintenance.view_task")),
]


@pytest.fixture(autouse=True)
def _just_migrated(stage, monkeypatch):
    monkeypatch.setattr(timezone, "now", lambda: model_datetime(now()))
    MigrationRecorder.Migration.objects.update(applied=timezone.now())


def hourly(name, **fields):
    interval = IntervalSchedule.objects.create(every=1, period="hours")
    return PeriodicTask(name=name, task=name, interval=interval, **fields)


def deploy(stage):
    """Add a task for each kind of lateness, in ways that send no signal. Returns their names."""
    stage.task("stale", stale_after=HOUR)
    stage.task("entry", max_wait=HOUR)
    stage.task("row", max_wait=60)
    stage.app.conf.beat_scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    stage.app.conf.beat_schedule = {"entry": {"task": "entry", "schedule": DAY}}
    PeriodicTask.objects.bulk_create([hourly("row")])
    return ["stale", "entry", "row"]


def states(tasks):
    return {state(task) for task in tasks}


def every_row():
    labels = ("maintenance", "django_celery_beat")
    models = (model for label in labels for model in apps.get_app_config(label).get_models())
    return {model: list(model.objects.order_by("pk").values()) for model in models}


@pytest.mark.urls(__name__)
def test_no_command_page_or_scrape_writes(stage, admin_client):
    stage.start(stage.task("sync")).die()  # or its renewals would write
    stage.call(stage.task("retimed"))
    hourly("retimed").save()
    IntervalSchedule.objects.update(every=2)
    deploy(stage)
    stage.pass_time(DAY, sweep=False)
    before = every_row()

    for command in ("status", "status --format json", "why stale", "check", "report", "forecast"):
        done = maintenance(*command.split())
        assert (bool(done.out), done.error) == (True, "")
    addresses = [
        "/metrics",
        *(url(f"{model}_changelist") for model in ("task", "deferral", "lease", "action")),
        *(url(f"task_{page}", name="row") for page in ("detail", "run", "pause", "forget")),
        *(url(f"lease_{page}", name="heavy") for page in ("detail", "pause")),
    ]
    assert {admin_client.get(address).status_code for address in addresses} == {200}
    assert every_row() == before


def test_lateness_shows_where_nothing_has_ever_run(stage):
    tasks = deploy(stage)
    assert states(tasks) == {"new"}
    stage.pass_time(2 * HOUR, sweep=False)
    assert states(tasks) == {"overdue"}


@pytest.mark.parametrize("command", [["migrate"], ["maintenance", "sweep"]])
def test_what_is_deployed_to_an_old_site_counts_from_the_first_migrate_or_sweep(stage, command):
    stage.pass_time(30 * DAY, sweep=False)
    tasks = deploy(stage)
    call_command(*command, verbosity=0)
    assert states(tasks) == {"new"}
    stage.pass_time(2 * HOUR, sweep=False)
    call_command(*command, verbosity=0)
    assert states(tasks) == {"overdue"}


def test_an_estimated_start_raises_no_alert(stage):
    stage.pass_time(30 * DAY, sweep=False)
    deploy(stage)
    assert states(["stale", "entry"]) == {"overdue"}
    review.review()
    assert not Alarm.objects.exists()


def test_a_forgotten_task_counts_from_then(stage):
    tasks = deploy(stage)[:2]
    stage.pass_time(2 * HOUR, sweep=False)
    for task in tasks:
        maintenance("forget", task)
    assert states(tasks) == {"new"}
    stage.pass_time(2 * HOUR, sweep=False)
    assert states(tasks) == {"overdue"}


def test_a_beat_with_no_worker_cannot_keep_an_unseen_schedule_healthy(stage):
    stage.task("row", max_wait=60)
    PeriodicTask.objects.bulk_create([hourly("row", last_run_at=timezone.now())])
    for _ in range(3):
        stage.pass_time(HOUR, sweep=False)
        row = PeriodicTask.objects.get()
        row.last_run_at, row.no_changes = timezone.now(), True
        row.save()
    assert state("row") == "overdue"


def test_an_edit_with_no_signal_counts_from_the_last_sweep(stage):
    stage.task("row", max_wait=60)
    hourly("row", enabled=False).save()
    stage.pass_time(9 * DAY)
    periodic.run_due({})
    PeriodicTask.objects.update(enabled=True)
    assert state("row") == "new"
    stage.pass_time(2 * HOUR, sweep=False)
    assert state("row") == "overdue"
