"""What a released version stored must open whole in every later one. Never regenerate the files."""

import json
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
from celery.schedules import crontab
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from kombu import Exchange, Queue

from maintenance import current_hold, models
from maintenance.rules.digests import digest
from maintenance.rules.options import Options
from maintenance.rules.spec import Spec
from maintenance.runtime import recorder
from maintenance.status.current import read_status
from maintenance.store import registry
from tests.operator.command_tools import maintenance

from .stage import state, streak


def read(file_name):
    return json.loads(Path(__file__).with_name(file_name).read_text())


@contextmanager
def restored(rows, migration):
    """Load rows into the tables as that migration left them, and migrate on after the block."""
    call_command("migrate", "maintenance", migration, verbosity=0)
    try:
        old = MigrationLoader(connection).project_state(("maintenance", migration)).apps
        for row in rows:
            model = old.get_model(row["model"])
            field = model._meta.get_field
            values = {name: field(name).to_python(v) for name, v in row["fields"].items()}
            key = None if model._meta.auto_field else row["pk"]
            model(pk=key, **values).save(force_insert=True)
        yield old
    finally:
        call_command("migrate", "maintenance", verbosity=0)


def test_calls_parked_by_version_0_1_run_with_their_arguments_canvas_and_cursor(new_stage):
    stage = new_stage(name="stored")
    rows = read("stored_by_0_1.json")
    with restored(rows, "0001_initial"):
        pass
    stage.task("sync", lambda tenant: [tenant, current_hold().cursor], lease="tenant-{tenant}")
    backup = stage.task("backup", lambda kind, level: [kind, level, backup.request.headers])
    stage.task("after", lambda previous: previous, lease="other")
    assert (streak("backup").blocked_by, streak("sync").reason) == ("reindex", "replica-lag")

    stored_at = max(row["fields"].get("latest", 0) for row in rows)
    stage.pass_time(stored_at + 61 - read_status().now)
    stage.work("stored")
    stage.work()

    assert stage.app.AsyncResult("resumed").get() == [3, {"page": 7}]
    assert stage.app.AsyncResult("next").get() == ["full", 9, {"tenant": "a"}]
    assert [state(name) for name in ("backup", "sync", "reindex")] == ["ok", "ok", "failing"]


def test_a_task_that_a_new_worker_registered_before_the_migration_is_kept(stage):
    spec = Spec("early", Options(max_wait=7), ("heavy",), True)
    with restored([], "0001_initial"):
        registry.register([spec])
    assert read_status().task("early").facts.spec == spec


def test_going_back_leaves_only_alarms_that_version_0_1_can_clear(stage):
    def report(tenant, name):
        return 1 / (name == "good")

    keyed = stage.task("report", report, lease="tenant-{tenant}", key="{name}", stale_after=60)
    for call in [(1, "good"), (1, "bad"), (1, "worse"), (2, "other")]:
        stage.call(keyed, *call)
    stage.call(stage.task("watched", lambda: 1 / 0, lease=[]))
    recorder.wait()
    assert state("watched") == "failing"
    jobs = {job.name: job for job in models.JobState.objects.all()}

    with restored([], "0001_initial") as old:
        tasks = old.get_model("maintenance", "Task").objects.values_list("name", flat=True)
        assert ("report" in tasks, "watched" in tasks) == (True, False)
        rows = old.get_model("maintenance", "Standing").objects
        assert {row.id: (row.succeeded_at, row.failed_at) for row in rows.all()} == {
            digest("report", "tenant-1"): (jobs["good"].succeeded_at, jobs["worse"].failed_at),
            digest("report", "tenant-2"): (None, jobs["other"].failed_at),
        }
    assert state("report") == "failing"
    stage.call(keyed, 1, "good"), stage.call(keyed, 2, "good")
    assert state("report") == "ok"


EVERY_STAGE = read("stored_by_0_1_every_stage.json")
RENAMED = {
    "maintenance.schedule": "maintenance.schedulestate",
    "maintenance.latch": "maintenance.lock",
    "maintenance.standing": "maintenance.jobstate",
}
ECHOED = [*(f"backlog-{number}" for number in range(4)), "pickle", "options", "stamps"]


@pytest.fixture
def upgraded(new_stage):
    """The site of that file just after `migrate`, with its broker and its result backend."""
    stage = new_stage(
        name="kept",
        accept_content=["json", "pickle"],
        task_queues=[
            Queue("kept", Exchange("kept"), "kept"),
            Queue("topical", Exchange("topics", "topic"), "jobs.#"),
        ],
    )
    stage.queue = stage.app.conf.task_default_queue = "kept"
    stage.requests = {}

    def define(name, lease="heavy", **options):
        def body(*_, **__):
            stage.requests[task.request.id] = task.request
            return current_hold().cursor

        task = stage.task(name, body, lease=lease, **options)

    for name in ("echo", "retried", "reindex", "poll"):
        define(name)
    for name in ("resume", "mirror", "slow", "quick"):
        define(name, lease=name)
    define("digest", max_wait=1)
    define("paused", lease="held")
    define("nightly", lease="night", window=crontab(hour=3))
    stage.task("add", lambda x, y: x + y)
    stage.task("total", sum)

    stored_at = max(row["fields"].get("ended_at", 0) for row in EVERY_STAGE["rows"])
    stage.pass_time(stored_at - read_status().now, sweep=False)
    with restored(EVERY_STAGE["rows"], "0001_initial"):
        if apps.is_installed("django_celery_beat"):
            add_schedules(datetime.fromtimestamp(stored_at, UTC))
    stage.app.backend.client.cache.clear()
    for key, value in EVERY_STAGE["backend"].items():
        stage.app.backend.set(key.encode(), value)
    with stage.app.connection_for_write() as broker:
        stage.app.amqp.queues["topical"](broker.default_channel).declare()
        for wake in read("stored_by_0_1_every_stage.json")["broker"]:
            broker.default_channel._put("kept", wake)
    yield stage
    stage.lose(), stage.lose("topical")


def add_schedules(last_run_at):
    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    interval = IntervalSchedule.objects.create(every=30, period="days")
    # In bulk, since a save would add the rows of ours that the file has.
    PeriodicTask.objects.bulk_create(
        PeriodicTask(name=f"{task} schedule", task=task, interval=interval, last_run_at=last_run_at)
        for task in ("digest", "poll", "mirror")
    )


def work(stage):
    while stage.messages() or stage.messages("topical"):
        stage.work()
        stage.work("topical")


def test_every_row_of_version_0_1_survives_and_means_the_same(upgraded, caplog):
    for label, count in Counter(row["model"] for row in EVERY_STAGE["rows"]).items():
        assert apps.get_model(RENAMED.get(label, label)).objects.count() >= count, label
    assert set(models.Call.objects.values_list("stage", flat=True)) == {
        *("ready", "backlog", "granted", "lapsed", "asleep", "expired"),
        *("standby", "running", "dropped"),
    }
    expected = {
        "report": "ok",
        "fragile": "failing",
        "digest": "starved",
        "paused": "paused",
        "reindex": "running",
        "mirror": "running",
        "echo": "waiting",
        "nightly": "waiting",
    }
    assert {name: state(name) for name in expected} == expected
    assert "new disks" in maintenance("why", "paused").out
    assert "ZeroDivisionError" in maintenance("why", "fragile").out
    report = json.loads(maintenance("report", "--format", "json").out)
    assert sorted(action["actor"] for action in report["actions"]) == ["ada", "ada"]

    # The alarms that it had raised are not raised again.
    assert maintenance("sweep").code == 0
    assert [r.getMessage() for r in caplog.records if r.levelname == "ERROR"] == []


def test_calls_of_version_0_1_run_from_every_stage(upgraded):
    stage, requests = upgraded, upgraded.requests
    work(stage)
    assert list(requests) == ["granted"]
    assert requests["granted"].headers == {"tenant": "north"}
    assert requests["granted"].expires

    stage.pass_time(121)  # The two holders died with the old workers.
    work(stage)
    assert {"rerun", "standby", "lapsed", "tick", "topic"} <= requests.keys()
    assert [call for call in requests if call in ECHOED] == ECHOED
    results = {"cursor": {"page": 7}, "retry": 3, "chord": 10}
    assert {call: stage.app.AsyncResult(call).result for call in results} == results
    assert stage.app.AsyncResult("dropped").state == "REVOKED"
    assert requests["retry"].retries == 1
    assert list(requests["pickle"].args) == [{date(2020, 2, 29)}]
    assert requests["stamps"].stamps == {"batch": "b-1"}
    route = requests["topic"].delivery_info
    assert (route["exchange"], route["routing_key"]) == ("topics", "jobs.eu")
    sent = requests["options"]
    assert list(sent.kwargs.items()) == [("b", 1), ("a", 2)]
    assert (sent.headers, sent.shadow, sent.argsrepr) == ({"tenant": "south"}, "alias", "(hidden)")
    assert (sent.delivery_info["priority"], sent.timelimit[0]) == (4, 50)
    assert sent.expires

    assert state("digest") == "starved"
    stage.tick(stage.app.tasks["digest"], task_id="next")
    assert state("digest") == "ok"

    assert "Requeued 1 call" in maintenance("requeue", "paused").out
    work(stage)
    assert not {"paused", "window"} & requests.keys()
    stage.pass_time((3.5 * 3600 - read_status().now) % 86400)
    work(stage)
    assert {"paused", "window"} <= requests.keys()
    assert len(stage.runs) == len(requests) + 3  # Those of the chord are not noted.
    assert not {"forgotten", "expired", "dropped"} & requests.keys()
    assert (models.Deferral.objects.count(), models.Message.objects.count()) == (0, 0)
