"""Runs the examples of docs/guide.md and the README as they are written."""

import re
from datetime import datetime
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import celery
import pytest
from django.contrib.auth.models import Group
from django.utils import timezone

from maintenance import Deferred, shared
from maintenance.celery.discovery import guarded_in
from maintenance.conf import config
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.testing import busy
from maintenance.values import model_datetime
from tests.harness.waiting import wait_until
from tests.operator.command_tools import maintenance
from tests.operator.watched import go_to, now

from .stage import state, streak

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    section.partition("\n")[0]: code
    for section in (ROOT / "docs/guide.md").read_text().split("\n## ")
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL)
}
STAND_INS = (
    "dump_database sync write_export combine rebuild_index send_digest rebuild_cache replica_lag "
    "remind load_prices build_report run_migrations index vacuum_tables archive render"
)


class Example:
    """One namespace, with mocks for the project's own code."""

    def __init__(self, settings):
        self._settings = settings
        vars(self).update({name: MagicMock(name=name) for name in STAND_INS.split()})
        vars(self).update(Tenant=Group, ProjectTask=celery.Task, __name__="guide")

    def run(self, heading):
        exec(EXAMPLES.get(heading, heading), vars(self))
        self._settings.MAINTENANCE = getattr(self, "MAINTENANCE", {})
        return self


@pytest.fixture
def example(stage, settings, monkeypatch):
    monkeypatch.setattr(celery, "shared_task", partial(stage.app.task, shared=False, lazy=False))
    return Example(settings)


def test_every_example_is_run():
    source = Path(__file__).read_text()
    assert [heading for heading in EXAMPLES if f'.run("{heading}")' not in source] == []


def test_the_readme(stage, example):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example.run(next(block for block in blocks if "shared_task" in block))
    Group.objects.create(name="a")
    with busy("heavy"):
        results = [stage.call(example.backup), stage.call(example.sync_tenants)]
    stage.work()
    assert [result.state for result in results] == ["SUCCESS"] * 2
    assert (example.dump_database.call_count, example.sync.call_count) == (1, 1)


def test_watching(stage, example):
    example.run("Watch first").remind.side_effect = [ValueError, None]
    actions.pause(Scope.ALL, "", 60, actions.operator("ops"))
    assert stage.tick(example.send_reminders).state == "FAILURE"
    example.import_prices()
    wait_until(lambda: state("guide.import_prices") == "ok", "the record")
    assert state("guide.send_reminders") == "failing"
    stage.call(example.send_reminders)
    wait_until(lambda: state("guide.send_reminders") == "ok", "the failure to clear")


def test_a_shared_lease(stage, example):
    example.run("Take turns with a lease")
    with busy("heavy"):
        assert stage.call(example.backup).state == "DEFERRED"
    stage.work()
    example.dump_database.assert_called_once()


def test_a_long_job(stage, example):
    example.run("Let a long job step aside")
    tenants = [Group.objects.create(name=name) for name in "ab"]
    ops = actions.operator("ops")
    example.sync.side_effect = lambda _: actions.pause(Scope.LEASE, "heavy", 60, ops)
    result = stage.call(example.sync_tenants)
    for _ in tenants:
        assert result.state == "DEFERRED"
        stage.pass_time(61)
        stage.work()
    assert ([call.args[0] for call in example.sync.mock_calls], result.state) == (
        tenants,
        "SUCCESS",
    )


def test_slots_and_lists(stage, example):
    example.run("Slots, lists and names from arguments")
    for name in ("one", "another"):
        stage.start(stage.task(name, lease="io"))
    with busy("tenant-1"):
        assert stage.call(example.export, 2).state == "SUCCESS"
        waiting = [stage.call(example.export, 1), stage.call(example.merge_tenants, [1, 2])]
        assert [result.state for result in waiting] == ["DEFERRED"] * 2
    stage.work()
    assert [result.state for result in waiting] == ["SUCCESS"] * 2


def test_many_at_once(stage, example):
    example.run("Many at once, or one alone")
    with busy(shared("db")):
        tasks = (example.send_invoices, example.consistent_dump, example.send_invoices)
        results = [stage.call(task) for task in tasks]
        assert [result.state for result in results] == ["SUCCESS", "DEFERRED", "DEFERRED"]
    stage.work()
    assert (example.send_digest.call_count, example.dump_database.call_count) == (2, 1)


def test_a_rate(stage, example):
    example.run("Limit a rate across workers")
    results = [stage.call(example.push_contacts, tenant) for tenant in range(21)]
    assert (example.sync.call_count, results[-1].info["reason"]) == (20, "rate-limited")
    stage.pass_time(901)
    stage.work()
    assert results[-1].state == "SUCCESS"


def test_jobs(stage, example):
    example.run("Many jobs under one task name").render.side_effect = lambda name: name != "sales"
    for report in ("sales", "stock"):
        assert stage.call(example.run_report, report).state == "SUCCESS"
    assert maintenance("check").code == 2
    assert maintenance("forget", "run_report", "--job", "sales").code == 0
    assert maintenance("check").code == 0


def test_progress(stage, example):
    example.run("Show progress, and notice a hang")
    for name in "abcd":
        Group.objects.create(name=name)
    seen = []
    example.archive.side_effect = lambda _: seen.append(maintenance("why", "archive_tenants").out)
    assert stage.call(example.archive_tenants).state == "SUCCESS"
    assert "75%" in seen[-1]


def test_a_window(stage, example):
    example.run("Run only at night")
    stage.pass_time(datetime.fromisoformat("2031-01-01T21:30Z").timestamp() - read_status().now)
    assert stage.call(example.reindex).info["reason"] == "outside-window"
    stage.pass_time(1801)
    stage.work()
    example.rebuild_index.assert_called_once()


def test_staying_in_a_window(stage, example, settings):
    example.run("Stop at dawn, and go on the next night")
    settings.MAINTENANCE = {"LEASE_TTL": 10**5}
    tenants = [Group.objects.create(name=name) for name in "ab"]
    go_to(stage, "2031-01-01T04:30Z")
    example.archive.side_effect = lambda _: stage.pass_time(3600, sweep=False)
    result = stage.call(example.compact_tenants)
    assert (example.archive.call_count, result.state) == (1, "DEFERRED")
    go_to(stage, "2031-01-01T22:01Z")
    stage.work()
    assert [call.args[0] for call in example.archive.mock_calls] == tenants
    assert result.state == "SUCCESS"


def test_two_beats_and_merging(stage, example):
    example.run("Two beats, and bursts of the same call")
    with busy("guide.refresh_cache"):
        for region in ("eu", "eu", "us"):
            stage.tick(example.hourly_digest)
            stage.call(example.refresh_cache, region)
    stage.work()
    assert (example.send_digest.call_count, example.rebuild_cache.call_count) == (1, 2)


def test_defer(stage, example):
    example.run("Not now").replica_lag.side_effect = [99, 0]
    assert stage.call(example.monthly_report).info["reason"] == "replica-lag"
    stage.pass_time(61)
    stage.work()
    example.build_report.assert_called_once()


def test_a_hold(example, capsys):
    example.run("Outside Celery").run_migrations.assert_called_once()
    with busy("heavy", by="backup"):
        example.run(EXAMPLES["Outside Celery"].replace("wait=300", "wait=0.1"))
    assert (capsys.readouterr().out, streak("deploy").count) == ("Blocked by backup\n", 1)


def test_the_fence(example):
    example.run("Guard outside writes with the fence")
    example.publish_index()
    example.publish_index()
    first, second = (call.kwargs["fence"] for call in example.index.swap.mock_calls)
    assert first < second


def test_a_base_class_and_a_foreign_task(stage, example):
    example.run("Your own base class, and tasks you do not own")
    guarded = {task.name: task for task in guarded_in(stage.app)}
    with busy("heavy"):
        for name in ("guide.vacuum", "celery.backend_cleanup"):
            with pytest.raises(Deferred):
                guarded[name]()


def test_a_forecast(stage, example, monkeypatch):
    pytest.importorskip("django_celery_beat")
    from tests.operator.schedule_tools import add, cron

    monkeypatch.setattr(timezone, "now", lambda: model_datetime(now()))
    go_to(stage, "2031-03-04T12:00Z")
    example.run("See trouble before it comes")
    example.sync.side_effect = lambda: stage.pass_time(3 * 3600)
    example.dump_database.side_effect = lambda: stage.pass_time(1200)
    for task, minute in ((example.sync_everything, 0), (example.backup, 30)):
        add(task.name, task=task.name, **cron(minute, 1))
        stage.tick(task, headers={"periodic_task_name": task.name})
    done = maintenance("forecast", "--check")
    shown = done.out.partition("\n\n")[2]
    assert done.code == 2
    assert f"```text\n{shown}```" in (ROOT / "docs/guide.md").read_text()


def test_a_management_command(stage, example):
    example.run("Schedule a management command")
    ticks = [stage.tick(example.manage, command) for command in ("nosuch", "clearsessions")]
    assert [tick.state for tick in ticks] == ["FAILURE", "SUCCESS"]
    assert "This concerns `nosuch`." in maintenance("why", "manage").out


def test_tenants(stage, example):
    example.run("Many tenants")
    with busy(shared("tenant-1")):
        assert stage.call(example.import_orders, 1).state == "SUCCESS"
        assert [stage.call(example.move_tenant, pk).state for pk in (1, 2)] == [
            "DEFERRED",
            "SUCCESS",
        ]
    stage.work()
    assert example.archive.call_count == 2
    assert config().rate_of("tenant-1") == (60, 3600)


def test_backup_and_restore(stage, example):
    example.run("Back up and restore")
    writer, parked = stage.task("writer", lease=shared("db")), []

    def dump_and_restore():
        parked.append(stage.call(writer))
        assert "writer" in maintenance("restored", "mark").out

    example.dump_database.side_effect = dump_and_restore
    assert stage.call(example.nightly_backup).state == "SUCCESS"
    stage.work()
    assert parked[0].state == "DEFERRED"
    maintenance("restored", "run", "writer")
    stage.work()
    assert parked[0].state == "SUCCESS"


def test_the_tests(example):
    example.run("Take turns with a lease").run("Let a long job step aside").run("Test your tasks")
    example.test_backup_waits_for_the_sync(None)
    example.test_sync_resumes_after_every_checkpoint(None)
    assert example.sync.call_count == 3
