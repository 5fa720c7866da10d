"""Calls that were parked before a deploy changed their task."""

import socket

import pytest

from tests.e2e.steps import lease_held, send_deferred
from tests.settings import INSTALLED_APPS

GUARD = {"MAINTENANCE": {"TASKS": {"double": {"lease": "heavy"}}}}


@pytest.fixture
def paused_site(site):
    site.manage("maintenance", "pause", "--all", "--for", "1h")
    return site


def test_a_worker_that_is_stopped_just_as_it_parks_a_call_exits(paused_site):
    site = paused_site
    worker = site.worker(args=["--include=tests.e2e.untimely_stop"])
    send_deferred(site, "backup")
    assert worker.wait() == 0


def test_a_call_whose_task_is_gone_blocks_nobody_and_is_shown(paused_site):
    site = paused_site
    old_worker = site.worker(args=["--include=tests.e2e.retired_tasks"])
    send_deferred(site, "retired")
    backup = send_deferred(site, "backup")
    old_worker.stop()

    site.worker()
    site.manage("maintenance", "resume", "--all")
    assert site.result(backup) == "backed up"
    site.wait_until(lambda: site.task_status("retired")["reason"] == "unknown-task", "the reason")
    assert "does not know this task" in site.manage("maintenance", "why", "retired").stdout


def test_a_call_whose_task_is_guarded_no_more_runs_and_is_not_woken_again(paused_site):
    site = paused_site
    old_worker = site.worker(settings=GUARD)
    call = send_deferred(site, "double", [21])
    old_worker.stop()

    site.worker()
    site.manage("maintenance", "resume", "--all")
    assert site.result(call) == 42
    site.wait_until(lambda: not site.streaks(), "its streak to end")
    assert "waiting_calls" not in site.task_status("double")


def leased(lease, **more):
    return {"MAINTENANCE": {"TASKS": {"per_tenant": {"lease": lease}}, **more}}


def test_old_and_new_calls_of_a_tenant_do_not_overlap_after_a_change_of_lease(paused_site):
    site = paused_site
    old_worker = site.worker(settings=leased("heavy"))
    old = [send_deferred(site, "per_tenant", [tenant]) for tenant in "aaaab"]
    old_worker.stop()

    site.worker(concurrency=3, settings=leased("tenant-{tenant}"))
    new = send_deferred(site, "per_tenant", ["a"])
    site.open_gate("b")
    site.manage("maintenance", "resume", "--all")
    assert site.result(old[-1]) == ["tenant-b"]
    site.wait_for_event("start", tenant="a")
    assert len(site.witness.events("start", tenant="a")) == 1
    site.open_gate("a")
    assert [site.result(call) for call in (*old[:-1], new)] == [["tenant-a"]] * 5


def test_a_new_worker_fills_the_slots_that_were_added_during_a_long_run(site):
    site.worker(concurrency=4)
    with lease_held(site):
        calls = [send_deferred(site, "blocker", ["later"]) for _ in range(5)]
        site.worker(concurrency=3, settings={"MAINTENANCE": {"SLOTS": {"heavy": 4}}})
        site.wait_for_event("start", gate="later", count=3)
        site.open_gate("later")
    assert [site.result(call) for call in calls] == [None] * 5


def test_a_rename_and_then_an_uninstall(paused_site):
    site = paused_site
    worker = site.worker(args=["--include=tests.e2e.retired_tasks"], settings=GUARD)
    renamed = send_deferred(site, "retired")
    calls = [send_deferred(site, "double", [number]) for number in range(4)]
    # A message that is not acknowledged by the time the worker stops would come again.
    site.wait_for_state(site.send("no such task"), "FAILURE")
    worker.stop()

    rename = ("maintenance", "requeue", "retired", "--as", "foreign")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{refusing.getsockname()[1]}/0"
        down = {"CELERY_BROKER_URL": url, "CELERY_BROKER_TRANSPORT": None}
        failed = site.manage(*rename, settings=down, check=False)
    assert (failed.returncode, "refused" in failed.stderr) == (1, True)
    site.manage(*rename)
    assert "4 parked calls" in site.manage("migrate", "maintenance", "zero", check=False).stderr
    site.manage("maintenance", "requeue")
    site.manage("migrate", "maintenance", "zero")

    apps = [*(app for app in INSTALLED_APPS if app != "maintenance"), "tests.harness.inside"]
    site.worker(settings={"INSTALLED_APPS": apps, "CELERY_IMPORTS": ["tests.e2e.plain_tasks"]})
    assert site.result(renamed) == "foreign result"
    assert [site.result(call) for call in calls] == [0, 2, 4, 6]
    assert len(site.witness.events("start")) == 5
