import html
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from maintenance.models import PastStreak, Run
from maintenance.status.current import read_status
from maintenance.status.diagnosis import diagnose
from maintenance.testing import busy

from .admin_pages import names, past_streak, rows, run, staff, url, words

LISTS = [f"{model}_changelist" for model in ("task", "jobstate", "deferral", "lease", "action")]


@pytest.fixture
def starved(stage):
    stage.task("idle", lease="quiet")
    stage.start(stage.task("sync", max_hold=86400))
    stage.call(stage.task("backup", max_wait=600), "hunter2")
    stage.call(stage.task("audit", max_wait=86400))
    stage.pass_time(7800)


def schedule(task):
    beat = pytest.importorskip("django_celery_beat.models")
    interval = beat.IntervalSchedule.objects.create(every=4, period="hours")
    return beat.PeriodicTask.objects.create(name=f"{task} often", task=task, interval=interval)


def test_task_page_gives_an_unreadable_timing_once(stage, admin_client):
    stage.task("backup")
    interval = schedule("backup").interval
    type(interval).objects.update(period="fortnights")
    (row,) = rows(admin_client.get(url("task_detail", name="backup")), within="schedules")
    assert row.count("cannot be read") == 1


def test_streaks_are_listed_worst_first(starved, admin_client):
    page = admin_client.get(url("deferral_changelist"))
    assert names(page) == ["backup", "audit"]
    assert rows(page)[0] == (
        "backup starved 2 h 10 min limit 10 min 1 last 2 h 10 min ago lease-held sync -"
    )
    assert re.search(r'datetime="[^"]+" title="[\d-]+ [\d:]+ UTC">2 h 10 min<', page.text)


def test_lease_list_shows_the_holder_and_the_waiters_in_order(starved, admin_client):
    heavy, quiet = rows(admin_client.get(url("lease_changelist")))
    assert re.match(r"heavy held sync for 2 h 10 min worker@test, pid \d+, heartbeat ", heavy)
    assert heavy.endswith("backup 2 h 10 min audit 2 h 10 min")
    assert quiet == "quiet free - -"


def test_expired_lease_does_not_look_free(stage, admin_client):
    with busy("heavy", by="sync"):  # Good for a day, and never renewed.
        stage.pass_time(86400 + 1200, sweep=False)
        (row,) = rows(admin_client.get(url("lease_changelist")))
    assert row.startswith("heavy expired sync")
    assert row.endswith("expired 20 min ago -")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, ["backup", "sync", "audit", "idle"]),
        ({"state": "new"}, ["idle"]),
        ({"lease": "heavy", "q": "AUD"}, ["audit"]),
        ({"schedule": "enabled"}, ["idle"]),
        ({"q": "\x00nothing", "p": "x"}, []),
    ],
)
def test_overview_is_filtered_and_searched(starved, admin_client, query, expected):
    schedule("idle")
    assert names(admin_client.get(url("task_changelist", **query))) == expected


def test_overview_is_paged_at_a_fixed_number_of_queries(stage, admin_client):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(url("task_changelist"))
        return len(captured)

    schedule(stage.task("task000").name)
    few = queries()
    for number in range(1, 103):
        stage.task(f"task{number:03}")
    schedule("task001")
    assert queries() == few
    assert names(admin_client.get(url("task_changelist", p=2))) == ["task100", "task101", "task102"]


def test_schedule_is_linked_for_those_who_may_see_it(stage, admin_client, client):
    link = f"/admin/django_celery_beat/periodictask/{schedule(stage.task('sync').name).pk}/change/"
    assert link in admin_client.get(url("task_changelist")).text
    page = staff(client, "view_task").get(url("task_changelist"))
    assert "every 4 hours" in page.text
    assert link not in page.text


def test_task_page_has_the_diagnosis_the_queue_and_the_blockers(starved, admin_client):
    page = admin_client.get(url("task_detail", name="audit"))
    status = read_status()
    assert diagnose(status, status.task("audit"))[0] in words(page)
    assert rows(page, "queue")[0].startswith("heavy 2 of 2 backup 2 h 10 min")
    assert rows(page, "blockers") == ["sync 2 h 10 min -"]


def test_history_is_paged_and_outlives_its_task(stage, admin_client):
    now = read_status().now
    Run.objects.bulk_create(run("gone", now - n * 600, now - n * 599) for n in range(1, 22))
    PastStreak.objects.create(**past_streak("gone", now - 4200, now - 600))
    first = admin_client.get(url("task_detail", name="gone"))
    assert len(rows(first, "runs")) == 20
    assert rows(first, "streaks") == ["10 min ago revoked 1 h 1 h (limit 10 min) 3 sync, 1 h"]
    assert 'href="?name=gone&amp;runs=2#runs"' in first.text
    assert len(rows(admin_client.get(url("task_detail", name="gone", runs=2)), "runs")) == 1


@pytest.mark.parametrize("name", ["nobody", "", "a\x00b", "x" * 201])
def test_unknown_task_is_not_found(stage, admin_client, name):
    assert admin_client.get(url("task_detail", name=name)).status_code == 404


@pytest.mark.parametrize("name", ["../a/b?c#d%2F&e", "<script>x</script>", "jöb 💾 ", "a\nb"])
def test_every_link_works_whatever_the_name(stage, admin_client, name):
    stage.start(stage.task(name, lease=name))
    stage.call(stage.task(f"{name}2", lease=name), "hunter2")
    pending, seen = {url(page) for page in LISTS}, set()
    while pending:
        seen.add(address := pending.pop())
        page = admin_client.get(address)
        assert page.status_code == 200, address
        assert not re.search("<script>|<style|style=|hunter2", page.text), address
        links = re.findall(r'href="(/admin/maintenance/[^"]+\?[^"]+)"', page.text)
        pending |= set(map(html.unescape, links)) - seen
    assert {url("task_detail", name=name), url("lease_pause", name=name)} <= seen


@pytest.mark.parametrize("page", [*LISTS, "task_detail", "lease_detail"])
def test_viewing_needs_its_permission(stage, client, page):
    stage.task("heavy")
    address = url(page, name="heavy")
    assert client.get(address).status_code == 302
    assert staff(client, "run_task").get(address).status_code == 403
    assert staff(client, "view_task").get(address).status_code == 200


@pytest.mark.parametrize("table", ["maintenance_deferral", "maintenance_run"])
def test_unreadable_database_is_unknown(stage, admin_client, monkeypatch, table):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    connection.cursor().execute(f"ALTER TABLE {table} RENAME TO away")
    try:
        page = admin_client.get(url("lease_detail", name="heavy"))
    finally:
        connection.cursor().execute(f"ALTER TABLE away RENAME TO {table}")
    assert page.status_code == 503
    assert "the state of every task is unknown" in words(page)


@pytest.mark.urls("tests.operator.admin_pages")
def test_custom_site_links_only_to_itself(stage, admin_client):
    schedule(stage.task("sync").name)
    for address in ("task/", "task/detail/?name=sync", "lease/detail/?name=heavy"):
        page = admin_client.get(f"/other/maintenance/{address}")
        assert 'href="/other/maintenance/' in page.text
        assert 'href="/admin/' not in page.text


def test_exact_times_are_local_without_time_zone_support(starved, admin_client, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    assert ' JST">2 h 10 min<' in admin_client.get(url("deferral_changelist")).text


@pytest.mark.urls("tests.operator.admin_pages")
def test_pages_work_without_beat(starved, admin_client, settings):
    settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if "beat" not in app]
    # The default site still has beat's models registered.
    for page in ("task/", "task/detail/", "task/run/"):
        assert "backup" in words(admin_client.get(f"/other/maintenance/{page}?name=backup"))
