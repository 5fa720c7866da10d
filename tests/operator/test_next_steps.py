"""Every bad state ends with what to do, and the command that it gives works."""

import os
import re
import subprocess
import sys

import pytest

from maintenance import Defer, hold
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.status.diagnosis import diagnose
from tests.contract.stage import LONG_TTL, state, table_away
from tests.harness.waiting import wait_until

from .admin_pages import rows, url, words
from .command_tools import maintenance
from .test_admin import schedule


def why(name, *options):
    return maintenance("why", *options, "--", name).out.splitlines()


def follow(sentence):
    """Run the sentence's last command, with the arguments that a shell would give it."""
    command = re.findall("`manage.py maintenance ([^`]+)`", sentence)[-1]
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True)
    assert maintenance(*printed.split("\0")[:-1]).code == 0


@pytest.mark.parametrize("name", ["sync", "it's $(echo x) é", "-x", "a`b\nc"])
def test_the_command_clears_one_failure_whatever_the_name(stage, name):
    task = stage.task(name, lambda tenant: 1 / 0, key="{tenant}")
    for tenant in ("t*", "t2"):
        stage.call(task, tenant)
    assert why(name)[-1].startswith("Next, for `'t*'`: find the cause in the worker's log")
    follow(why(name)[-1])
    assert [finding.job.name for finding in read_status().task(name).troubles()] == ["t2"]


def test_admin_why_and_alert_end_alike_with_the_holder(stage, admin_client, alerts):
    held = stage.start(stage.task("sync", max_hold=86400))
    stage.call(stage.task("backup", max_wait=600))
    stage.pass_time(700)
    maintenance("sweep")
    step = why("backup")[-1]
    assert f"pid {os.getpid()} on worker@test, id {held.result.id}." in step
    assert f"`manage.py maintenance cancel {held.result.id}`" in step
    assert wait_until(lambda: alerts, "an alert")[0].message.endswith(step)
    page = admin_client.get(url("task_detail", name="backup")).text
    assert step.replace("`", "") in words(re.sub("</?code>", "", page))
    follow(step)
    stage.work()
    assert state("backup") == "ok"


@pytest.mark.parametrize("limit", ["max_hold", "stall_after"])
def test_a_run_past_its_limit_is_named_and_a_healthy_one_needs_nothing(stage, limit):
    held = stage.start(stage.task("sync", **{limit: 600}))
    assert not why("sync")[-1].startswith("Next")
    stage.pass_time(700)
    assert held.result.id in why("sync")[-1]


def test_a_queue_with_no_worker_is_named(stage):
    held = stage.start(stage.task("sync"))
    stage.call(stage.task("backup", max_wait=600), queue="night shift")
    held.end()
    stage.pass_time(700)
    assert why("backup")[-1].endswith(" worker --queues='night shift'`.")
    stage.lose("night shift")


def test_a_pause_that_holds_work_back_can_be_ended(stage):
    actions.pause(Scope.LEASE, "heavy", 3600, actions.operator("ops", "disks"))
    stage.call(stage.task("backup", max_wait=600))
    stage.pass_time(700)
    follow(why("backup")[-1])
    assert not read_status().pauses


def test_each_job_has_its_own_reason_and_retry_time(stage):
    def body(tenant):
        raise Defer(f"{tenant} is busy", retry_after=7200 if tenant == "a" else 36000)

    sync = stage.task("sync", body, key="{tenant}", max_wait=600)
    stage.call(sync, "a")
    stage.call(sync, "b")
    stage.pass_time(1800)
    said = " ".join(why("sync", "--job", "a"))
    assert re.search(r"itself: a is busy. It tries again in (89|90) min, at \d{4}-", said)
    assert "It deferred itself: b" not in said


def test_a_missed_due_time_stands_out_and_then_points_at_beat(stage, admin_client):
    schedule(stage.task("backup", max_wait=3600).name)
    maintenance("sweep")
    assert "missed" not in rows(admin_client.get(url("task_changelist")))[0]
    stage.pass_time(4 * 3600 + 1500)
    assert state("backup") == "new"
    assert (
        "missed, 25 min ago" in rows(admin_client.get(url("task_changelist", schedule="missed")))[0]
    )
    assert "missed, 25 min ago" in maintenance("status").out
    assert "was due 25 min ago, and has not arrived" in why("backup")[-1]
    assert "1 schedule missed a due time" in admin_client.get("/admin/").text
    stage.pass_time(3600)
    assert re.match("Next: check that beat is running.*`celery -A .* beat`", why("backup")[-1])


def test_an_unreadable_database_has_a_next_step(stage, admin_client):
    stage.task("backup")
    with table_away("maintenance_deferral"):
        status, front = read_status(), admin_client.get("/admin/")
    assert diagnose(status, status.task("backup"))[-1].endswith("`manage.py migrate maintenance`.")
    assert "No guarded task can start" in front.text


def test_a_failed_run_gives_its_exit_code(stage):
    program = (sys.executable, "-c", "raise SystemExit(3)")
    assert maintenance("run", "--lease", "heavy", "--name", "dump", "--", *program).code == 3
    assert why("dump")[0].startswith("dump failing: its last run reported `exit code 3`")


def test_a_job_given_for_a_task_leads_to_its_diagnosis(stage):
    stage.call(stage.task("sync", lambda tenant: 1 / 0, key="{tenant}"), "acme $inc")
    error = maintenance("why", "acme $inc").error
    assert "It is a job of 'sync'" in error
    follow(error)


def test_a_holder_that_cannot_be_cancelled_is_not_advised_to_be(stage):
    with hold("heavy", name="dump", max_hold=600, lease_ttl=LONG_TTL):
        stage.pass_time(700)
        step = why("dump")[-1]
    assert ("maintenance cancel" in step, "maintenance release" in step) == (False, True)


def test_the_step_for_a_dead_holder_that_blocks_nobody_clears_its_state(stage):
    sync = stage.task("sync", lease_ttl=600)
    stage.start(sync).die()
    stage.pass_time(700)
    assert why("sync")[-1].endswith("has ended, then run the job again.")
    stage.call(sync)
    assert state("sync") == "ok"
