"""Calls that were parked before a deploy changed their task."""

import pytest

from tests.e2e.steps import send_deferred

GUARD = {"MAINTENANCE": {"TASKS": {"double": {"lease": "heavy"}}}}


@pytest.fixture
def paused_site(site):
    site.manage("maintenance", "pause", "--all", "--for", "1h")
    return site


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
