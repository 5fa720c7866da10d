"""Finding one job among many in the admin."""

import pytest
from django.db import connection

from maintenance.models import Action, Run
from maintenance.status.current import read_status

from .admin_pages import rows, run, staff, url, words


@pytest.fixture
def sync(stage):
    def body(tenant):
        raise KeyError if tenant == "tenant-1234" else OSError

    task = stage.task("sync", body, lease=["io", "db-{tenant}"], key="{tenant}", max_wait=600)
    for number in (17, 1234, *range(100, 112)):
        # Runs are searched by id too, and a random one may contain a number that is searched for.
        stage.call(task, f"tenant-{number}", task_id=f"id-{number}")
    return task


def found(client, page, within="result_list", **query):
    return rows(client.get(url(page, **query)), within)


def test_the_task_list_shows_the_fault_of_the_job_searched_for(sync, admin_client):
    (row,) = found(admin_client, "task_changelist", q="tenant-1234")
    assert "tenant-1234 : its last run raised KeyError" in row
    assert "and 13 more bad jobs" in row
    assert found(admin_client, "task_changelist", q="tenant-1") == []
    assert found(admin_client, "task_changelist", q="tenant-17 KeyError") == []


def test_a_healthy_schedule_is_not_given_another_jobs_fault(sync, admin_client):
    beat = pytest.importorskip("django_celery_beat.models")
    interval = beat.IntervalSchedule.objects.create(every=4, period="hours")
    beat.PeriodicTask.objects.create(name="acme", task="sync", interval=interval, args='["acme"]')
    (row,) = found(admin_client, "task_changelist", q="acme")
    assert "None of its bad jobs matches" in row
    assert "Error" not in row


@pytest.mark.parametrize(
    ("search", "count"),
    [
        ("", 14),
        ("tenant-1", 0),
        ("tenant-10*", 10),
        ("DB-TENANT-17", 1),
        ("keyerror", 1),
        ("234", 0),
        ("([\\é%\x00", 0),
    ],
)
def test_jobs_and_runs_are_searched_alike(sync, admin_client, search, count):
    assert len(found(admin_client, "jobstate_changelist", q=search)) == count
    assert len(found(admin_client, "task_detail", "runs", name="sync", q=search)) == count


def test_the_job_list_is_paged_and_filtered(sync, admin_client, monkeypatch):
    monkeypatch.setattr("maintenance.admin.base.StatusAdmin.list_per_page", 10)
    assert len(found(admin_client, "jobstate_changelist", task="sync", p=2)) == 4
    assert len(found(admin_client, "jobstate_changelist", error="KeyError")) == 1


def test_the_task_page_counts_its_jobs_and_each_has_a_page(sync, admin_client):
    assert "14 jobs in trouble" in words(admin_client.get(url("task_detail", name="sync")))
    (job,) = [f.job for f in read_status().task("sync").troubles() if f.detail == "KeyError"]
    page = admin_client.get(url("task_detail", name="sync", job=job.id))
    assert "raised KeyError" in words(page)
    assert "OSError" not in page.text
    assert "db-tenant-1234 , io" in rows(page, "runs")[0]
    assert "OSError" not in admin_client.get(url("task_detail", name="sync", job="gone")).text


def test_runs_are_filtered_by_result(stage, admin_client):
    now = read_status().now
    Run.objects.bulk_create(run("sync", now - n - 1, now - n) for n in range(30))
    run("sync", now - 99, now - 98, result="failed", error="KeyError").save()
    (row,) = found(admin_client, "task_detail", "runs", name="sync", result="failed")
    assert "KeyError" in row
    assert admin_client.get(url("task_detail", name="sync", result="lost")).status_code == 200


def test_a_task_that_is_starved_and_failing_is_under_both(stage, sync, admin_client):
    stage.start(stage.task("hog", lease="io", max_hold=86400))
    stage.call(sync, "tenant-5")
    stage.pass_time(700)
    (starved,) = found(admin_client, "task_changelist", state="starved")
    (failing,) = found(admin_client, "task_changelist", state="failing")
    assert "tenant-5 : starved" in starved
    assert "raised OSError" in failing
    assert "tenant-5" not in failing


def test_the_action_log_is_searched_by_action(stage, admin_client):
    for verb in ("pause", "release"):
        Action.objects.create(done_at=1, verb=verb, scope="lease", name="heavy")
    assert len(found(admin_client, "action_changelist", q="Release")) == 1


@pytest.mark.urls("tests.operator.admin_pages")
@pytest.mark.parametrize("site", ["/admin/", "/other/"])
def test_the_front_page_shows_trouble_to_those_who_may_see_it(
    sync, admin_client, client, monkeypatch, site
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    page = admin_client.get(site)
    assert "Jobs in trouble: failing 14 jobs" in words(page)
    assert f'href="{site}maintenance/jobstate/?state=failing"' in page.text
    assert "Guarded tasks" in page.text
    assert "tenant" not in staff(client).get(site).text
