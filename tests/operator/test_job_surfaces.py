"""How jobs are shown, cleared and aged out."""

import json
import re

import pytest
from django.contrib import admin
from django.urls import path

from maintenance.metrics import MetricsView
from maintenance.models import JobState
from maintenance.status.current import read_status
from maintenance.store.ageing import age_out_jobs
from tests.contract.stage import state, streak

from .admin_pages import rows, url, words
from .command_tools import maintenance

DAY = 86400
urlpatterns = [
    path("admin/", admin.site.urls),
    path("metrics", MetricsView.as_view(permission="maintenance.view_task")),
]


def failing(stage, *tenants, **options):
    sync = stage.task("sync", lambda tenant, divisor=0: 1 / divisor, key="{tenant}", **options)
    for tenant in tenants:
        stage.call(sync, tenant)
    return sync


def bad_jobs():
    (task,) = [task for task in read_status().as_json()["tasks"] if task["task"] == "sync"]
    return sorted(job.get("job", "") for job in task.get("bad_jobs", ()))


def schedule(name, task, *args):
    beat = pytest.importorskip("django_celery_beat.models")
    interval = beat.IntervalSchedule.objects.create(every=1, period="hours")
    return beat.PeriodicTask.objects.create(
        name=name, task=task, interval=interval, args=json.dumps(args)
    )


@pytest.mark.urls(__name__)
def test_every_surface_names_the_job_as_text_and_never_its_arguments(stage, admin_client, alerts):
    name = "<b>orders</b>\x1b"
    backup = stage.task("backup", lambda password, divisor: 1 / divisor)
    stage.tick(backup, "hunter2", 0, headers={"periodic_task_name": name})
    stage.tick(backup, "hunter2", 1, headers={"periodic_task_name": "users"})
    stage.pass_time(1)
    maintenance("sweep")
    commands = ("status", "status --format json", "why backup", "check", "report")
    texts = [maintenance(*command.split()).out for command in commands]
    pages = [url("task_changelist", q="orders"), url("task_detail", name="backup")]
    markup = [admin_client.get(page).text for page in (*pages, url("task_clear", name="backup"))]
    for text in (*texts, *map(words, markup), alerts[0].message, alerts[0].job):
        assert "<b>orders</b>" in text
        assert "hunter2" not in text
        assert "\x1b" not in text
    assert not any("<b>orders" in page for page in markup)
    assert 'job_name="<b>orders</b>' in admin_client.get("/metrics").text


@pytest.mark.urls(__name__)
def test_many_bad_jobs_are_counted_where_they_are_not_listed(stage, admin_client):
    failing(stage, *(f"t{number}" for number in range(25)))
    scraped = admin_client.get("/metrics").text
    assert scraped.count("maintenance_job_state{") == 20
    assert 'maintenance_task_bad_jobs{state="failing",task="sync"} 25.0' in scraped
    assert "And 14 more bad jobs" in maintenance("why", "sync").out
    assert maintenance("check").out.endswith("; and 22 more\n")
    one = maintenance("why", "sync", "--job", "t7").out
    assert re.findall("`(t\\d+)`", one) == ["t7"]
    assert len(bad_jobs()) == 25


def test_one_tasks_many_jobs_do_not_crowd_another_task_out_of_check(stage):
    failing(stage, *"abcd")
    stage.call(stage.task("backup", lambda: 1 / 0))
    assert "backup failing" in maintenance("check").out


def test_a_tick_that_expired_in_a_pause_is_shown_as_expired(stage):
    backup = stage.task("backup", max_wait=600)
    maintenance("pause", "--task", "backup", "--for", "10m")
    stage.tick(backup, expires=60)
    for seconds, expected in [(120, "paused"), (500, "waiting"), (3600, "starved")]:
        stage.pass_time(seconds)
        (task,) = read_status().as_json()["tasks"]
        assert (task["state"], task["reason"], task["expired_ticks"]) == (expected, "expired", 1)
        assert "waiting_calls" not in task
        assert maintenance("why", "backup").out.startswith(f"backup {expected}: its tick expired")
        assert "1 tick expired" in maintenance("status").out


def test_the_report_counts_ticks_replaced_and_dropped(stage):
    backup = stage.task("backup", min_interval=3600)
    holder = stage.start(stage.task("sync"))
    for _ in range(3):
        stage.tick(backup)
    holder.end()
    stage.work()
    stage.tick(backup)
    stage.pass_time(1)
    tasks = json.loads(maintenance("report", "--format", "json").out)["tasks"]
    (row,) = [row for row in tasks if row["task"] == "backup"]
    assert (row["ticks_replaced"], row["ticks_dropped"], row["runs"]) == (2, 1, 1)


def test_utilisation_counts_from_the_installation(stage, admin_client):
    holder = stage.start(stage.task("sync"))
    stage.pass_time(36_000)
    for expected in (1, 0.5):
        (lease,) = json.loads(maintenance("report", "--format", "json").out)["leases"]
        assert lease["utilisation"] == pytest.approx(expected, abs=0.01)
        page = admin_client.get(url("lease_detail", name="heavy", period="week"))
        assert f"{expected:.0%} of the time" in page.text
        holder.end()
        stage.pass_time(36_000)


@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        (["--job", "t1"], ["t10", "t[2]"]),
        (["--job", "t[2]"], ["t1", "t10"]),
        (["--job", "t1*"], ["t[2]"]),
        (["--lease", "hea*"], []),
        (["--failures"], []),
    ],
)
def test_clearing_drops_no_call(stage, arguments, left):
    sync = failing(stage, "t1", "t10", "t[2]")
    holder = stage.start(stage.task("backup"))
    waiting = stage.call(sync, "t1", 1)
    assert f"Cleared {3 - len(left)} job" in maintenance("forget", "sync", *arguments).out
    assert bad_jobs() == left
    holder.end()
    stage.work()
    assert waiting.state == "SUCCESS"


def test_a_job_that_is_not_on_record_is_refused(stage):
    failing(stage, "acme")
    assert "Did you mean 'acme'?" in maintenance("forget", "sync", "--job", "acm").error
    assert maintenance("forget", "sync", "--job", "").code == 1
    assert bad_jobs() == ["acme"]


def test_clearing_a_stale_job(stage):
    sync = failing(stage, stale_after=3600)
    stage.call(sync, "gone", 1)
    stage.pass_time(7200)
    stage.call(sync, "here", 1)
    assert (maintenance("forget", "sync", "--failures").code, bad_jobs()) == (1, ["gone"])
    maintenance("forget", "sync", "--job", "gone")
    assert state("sync") == "ok"


def test_clearing_one_overdue_schedule(stage):
    stage.task("sync", lambda tenant: None, max_wait=60)
    for name in ("orders", "users"):
        schedule(name, "sync", name)
    stage.pass_time(7200)
    maintenance("forget", "sync", "--job", "orders")
    assert bad_jobs() == ["users"]
    stage.pass_time(7200)
    assert bad_jobs() == ["orders", "users"]


def test_a_failure_ages_out_once_it_is_announced_and_old(stage, alerts):
    sync = failing(stage, "old")
    stage.pass_time(91 * DAY)
    stage.call(sync, "new")
    age_out_jobs()
    assert bad_jobs() == ["new", "old"]
    maintenance("sweep")
    maintenance("sweep")
    assert bad_jobs() == ["new"]
    assert (alerts[-1].job, alerts[-1].change) == ("old", "forgotten")


def test_the_streak_of_a_failure_that_ages_out_ends(stage):
    holder = stage.start(stage.task("backup"))
    failing(stage, "old")
    holder.end()
    stage.work()
    stage.pass_time(91 * DAY)
    maintenance("sweep")
    assert (state("sync"), streak("sync")) == ("new", None)


@pytest.mark.parametrize("expected_by", ["stale_after", "schedule", "beat_schedule", "a call"])
def test_a_failure_of_a_job_that_is_still_expected_never_ages_out(stage, expected_by):
    sync = failing(stage, "acme", stale_after=999 * DAY if expected_by == "stale_after" else None)
    if expected_by == "schedule":
        schedule("nightly", "sync", "acme")
    elif expected_by == "beat_schedule":
        stage.app.conf.beat_schedule = {"nightly": {"task": "sync", "schedule": DAY}}
    elif expected_by == "a call":
        stage.start(stage.task("backup"))
        stage.call(sync, "acme")
    stage.pass_time(91 * DAY)
    maintenance("sweep")
    assert JobState.objects.get(task="sync").failed_at


def test_a_schedule_keeps_the_failure_of_its_own_job_alone(stage):
    failing(stage, "acme", "gone")
    schedule("nightly", "sync", "acme")
    stage.pass_time(91 * DAY)
    maintenance("sweep")
    assert [job.name for job in JobState.objects.all()] == ["acme"]


def test_the_state_of_a_healthy_job_goes_when_nothing_sends_it(stage):
    stage.tick(stage.task("backup"))
    for days, kept in [(89, 1), (2, 0)]:
        stage.pass_time(days * DAY)
        age_out_jobs()
        assert (JobState.objects.count(), state("backup")) == (kept, "ok")


def test_status_names_the_jobs_that_hold_and_wait(stage):
    sync = stage.task("sync", lambda tenant: maintenance("status").out, key="{tenant}")
    holder = stage.start(stage.task("backup"))
    first, _ = (stage.call(sync, tenant) for tenant in ("acme", "bolt"))
    assert "sync [acme], sync [bolt]" in maintenance("status").out
    holder.end()
    stage.work()
    assert re.search(r"heavy +held +1/1 +sync \[acme\] ", first.result)


def test_a_lease_is_found_by_the_job_that_waits_for_it(stage, admin_client):
    stage.start(stage.task("backup"))
    failing(stage, "acme")
    (row,) = rows(admin_client.get(url("lease_changelist", q="acme")))
    assert row.startswith("heavy")
