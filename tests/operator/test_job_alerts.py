"""Alerts are per job."""

import pytest
from django.core import mail
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from benchmarks import statements
from maintenance.alerts import outbox, review
from maintenance.models import Alarm, Failure, JobState, Notice
from maintenance.rules import jobs
from tests.contract.stage import table_away

from .command_tools import maintenance
from .test_alerts import subjects, sweep
from .watched import now

pytestmark = pytest.mark.usefixtures("admins")


@pytest.fixture
def ship(stage):
    return stage.task(
        "ship", lambda order, divisor: 1 / divisor, lease="order-{order}", max_wait=60
    )


def told(alerts):
    return [(alert.job, alert.change, alert.state) for alert in alerts]


def starve(stage, ship, order):
    holder = stage.start(stage.task("audit", lease=f"order-{order}", max_hold=10**6))
    stage.call(ship, order, 1)
    stage.pass_time(100)
    return holder


@pytest.mark.parametrize(("order", "change"), [(2, "raised"), (1, "worsened")])
def test_an_old_failure_does_not_mask_a_new_starvation(stage, ship, alerts, order, change):
    stage.call(ship, 1, 0)
    sweep()
    starve(stage, ship, order)
    sweep()
    sweep()
    assert told(alerts) == [("order-1", "raised", "failing"), (f"order-{order}", change, "starved")]
    assert subjects() == ["ship is failing: order-1", f"ship is starved: order-{order}"]
    assert ("ZeroDivisionError" in alerts[1].message) == (order == 1)


def test_a_state_that_only_a_newer_release_knows_stops_no_alert(stage, ship, alerts):
    stage.call(ship, 1, 0)
    sweep()
    Alarm.objects.update(told="failing novel")
    stage.call(ship, 1, 1)
    sweep()
    assert told(alerts)[1:] == [("order-1", "recovered", "ok")]


def test_each_job_recovers_alone(stage, ship, alerts):
    for order, divisor in [(1, 0), (2, 0), (1, 1)]:
        stage.call(ship, order, divisor)
        sweep()
    assert told(alerts)[2:] == [("order-1", "recovered", "ok")]
    assert alerts[0].job_id == alerts[2].job_id != alerts[1].job_id


def test_a_failure_is_announced_though_a_success_follows_before_the_review(stage, ship, alerts):
    stage.call(ship, 1, 0)
    stage.call(ship, 1, 1)
    for _ in range(3):
        sweep()
    assert told(alerts) == [("order-1", "raised", "failing"), ("order-1", "recovered", "ok")]
    assert alerts[0].severity == 2
    assert "raised ZeroDivisionError" in alerts[0].message
    assert "A later run has succeeded." in alerts[0].message
    assert not Failure.objects.exists()


def test_a_failure_is_still_owed_after_an_unreadable_status(stage, ship, alerts):
    stage.call(ship, 1, 0)
    stage.call(ship, 1, 1)
    with table_away("maintenance_jobstate"):
        review.review()
        outbox.finish()
    sweep()
    assert ("order-1", "raised", "failing") in told(alerts)


def test_a_job_that_flaps_between_reviews_does_not_flood(stage, ship, alerts):
    for _ in range(10):
        stage.call(ship, 1, 0)
        stage.call(ship, 1, 1)
        review.review()
        review.review()
        outbox.finish()
        stage.pass_time(60)
    assert [alert.change for alert in alerts] == ["raised", "recovered", "raised"]


def test_a_cleared_job_is_forgotten_not_recovered_and_can_alert_again(stage, ship, alerts):
    stage.call(ship, 1, 0)
    sweep()
    maintenance("forget", "ship", "--job", "order-1")
    stage.call(ship, 1, 0)
    sweep()
    maintenance("forget", "ship", "--job", "order-1")
    sweep()
    assert [alert.change for alert in alerts] == ["raised", "raised", "forgotten"]


def test_2000_failing_jobs_make_one_digest(stage, ship, hook, settings, caplog):
    settings.MAINTENANCE = {"NOTIFY": ["admins", hook.url]}
    starve(stage, ship, 0)
    failed = {"task": "ship", "lease_set": "[]", "failed_at": now(), "failure": "OSError"}
    for model in (JobState, Failure):
        model.objects.bulk_create(
            model(**jobs.keyed("ship", f"key-{n}")._asdict(), **failed) for n in range(2000)
        )
    caplog.clear()
    tally = statements.Tally()
    with statements.watching(tally):
        review.review()
    outbox.finish()
    sweep()
    assert hook.titles == subjects() == ["2,001 alerts: 2,001 raised, 0 ended"]
    assert "ship starved" in mail.outbox[0].body
    assert 10 < tally.count < 120
    logged = [record.getMessage() for record in caplog.records]
    assert (len(logged), logged[-1]) == (51, "1,951 more alerts not logged.")
    assert (Failure.objects.count(), Notice.objects.count()) == (0, 0)


@pytest.fixture
def upgraded(stage, ship):
    """Release 0.1 had announced three tasks. One is failing on two leases; one has recovered."""
    call_command("migrate", "maintenance", "0001_initial", verbosity=0)
    old = MigrationLoader(connection).project_state(("maintenance", "0001_initial")).apps
    spec = '{"max_wait": 60, "leases": [], "fixed": false, "stale_after": null, "app": null, '
    for task in ("ship", "mended", "removed"):
        old.get_model("maintenance", "Alarm").objects.create(
            task=task, version=3, told="2", raised_at=1, calm_seconds=0
        )
    for task in ("ship", "mended"):
        old.get_model("maintenance", "Task").objects.create(
            name=task, spec=spec + '"start_window": ""}', first_seen_at=1, last_success_at=2
        )
    for lease in ("order-1", "order-2"):
        old.get_model("maintenance", "Standing").objects.create(
            id=jobs.of_leases("ship", (lease,)).id,
            task="ship",
            lease_set=f'["{lease}"]',
            failed_at=now(),
            failure="OSError",
        )
    call_command("migrate", "maintenance", verbosity=0)


def test_what_0_1_recorded_stays_failing_and_is_not_announced_again(stage, ship, upgraded, alerts):
    sweep()
    sweep()
    assert {(a.task_name, a.change) for a in alerts} == {
        ("mended", "recovered"),
        ("removed", "forgotten"),
    }
    stage.tick(ship, 1, 1)
    stage.call(ship, 3, 0)
    sweep()
    assert told(alerts)[2:] == [("order-3", "raised", "failing"), ("order-1", "recovered", "ok")]
    assert "ship [order-2] failing" in maintenance("check").out
    assert not Alarm.objects.filter(id__in=["ship", "mended", "removed"]).exists()
