"""The admin's list of the schedules that take no lease, and a watched task on the other pages."""

import pytest

from maintenance.models import Run, ScheduleState
from maintenance.status import unguarded
from maintenance.status.current import read_status
from tests.contract.stage import LONG_TTL
from tests.contract.test_watching import plain

from .admin_pages import open_form, rows, run, url, words

pytest.importorskip("django_celery_beat")
from .schedule_tools import add, every

PAGE = "unguardedtask_changelist"


def stage_overlaps(stage, settings):
    """For three nights the export runs into the reindex, and once into its own next run."""
    settings.MAINTENANCE = {"WATCH": True}
    stage.task("backup")
    for name in ("export", "reindex", "digest"):
        plain(stage, name=name)
    for name in ("backup", "export", "reindex", "digest"):
        add(f"nightly <{name}>", task=name, **every(24))
    add("retired", task="digest", enabled=False, **every(1))
    jobs = {state.task: state for state in ScheduleState.objects.filter(off_at=None)}
    midnight = read_status().now - 4 * 86400
    spans = [("export", 0, 600), ("reindex", 300, 900), ("digest", 900, 960)]
    spans = [(t, a + n * 86400, b + n * 86400) for n in range(3) for t, a, b in spans]
    Run.objects.bulk_create(
        run(t, midnight + a, midnight + b, lease="", job_id=jobs[t].job_id, job_name=jobs[t].name)
        for t, a, b in [*spans, ("export", -100, 60)]
    )


def test_it_lists_what_overlapped_most_first(stage, settings, admin_client):
    stage_overlaps(stage, settings)
    export, reindex, digest = rows(admin_client.get(url(PAGE)))
    assert "reindex nightly <reindex> 3 times, 15 min in all" in export
    assert "itself 1 time, 1 min in all" in export
    assert "export nightly <export> 3 times, 15 min in all" in reindex
    assert (digest.startswith("nightly <digest>"), digest[-1]) == (True, "-")
    assert len(rows(admin_client.get(url(PAGE, overlapped="yes", q="reindex")))) == 1


def test_a_busy_schedule_does_not_hide_the_long_runs(stage, settings, admin_client, monkeypatch):
    stage_overlaps(stage, settings)
    monkeypatch.setattr(unguarded, "_MOST_READ", 20)
    now = read_status().now
    Run.objects.bulk_create(run("digest", now - n, now - n + 0.1, lease="") for n in range(1, 50))
    assert "3 times, 15 min" in rows(admin_client.get(url(PAGE)))[0]


def test_without_watching_it_says_that_overlaps_are_not_known(new_stage, admin_client):
    stage = new_stage(beat_schedule={"in settings": {"task": "export", "schedule": 60}})
    plain(stage, name="export")
    add("in a table", task="export", **every(1))
    listed = rows(admin_client.get(url(PAGE)))
    assert [row.partition(" every")[0] for row in listed] == ["in a table", "in settings"]
    assert all("Not known without WATCH" in row for row in listed)


def test_a_watched_task_on_the_other_pages(stage, settings, admin_client):
    stage_overlaps(stage, settings)
    stage.start(stage.task("import", lease=[], lease_ttl=LONG_TTL))
    listed = rows(admin_client.get(url("task_changelist", kind="watched")))
    assert ["none: watched" in row for row in listed] == [True] * 4
    assert "1 guarded task and 4 watched" in words(admin_client.get("/admin/"))
    page = admin_client.get(url("task_detail", name="import"))
    assert ("A run began" in page.text, url("task_pause", name="import") in page.text) == (
        True,
        False,
    )
    assert "Sent export" in words(open_form(admin_client, url("task_run", name="export"))())
    assert len(stage.messages()) == 1
