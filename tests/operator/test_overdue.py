from datetime import datetime, timedelta

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

pytest.importorskip("django_celery_beat")

from django_celery_beat.models import (
    PeriodicTask,
    SolarSchedule,
)

from maintenance.beat import tracking
from maintenance.models import Call, PastStreak, ScheduleState
from maintenance.status.current import read_status
from maintenance.store.session import Session
from tests.contract.stage import state, streak

from .schedule_tools import (
    DAY,
    HOUR,
    NAME,
    about,
    add,
    admin_action,
    beat_sends,
    clocked,
    cron,
    disable,
    due,
    every,
    runs_after_release,
)
from .watched import go_to, moment, now

pytestmark = pytest.mark.usefixtures("django_on_stage_time")


@pytest.fixture
def backup(stage):
    go_to(stage, "2031-01-10T12:00Z")
    return stage.task("backup", max_wait=300)


def test_an_interval_is_overdue_max_wait_after_it_was_due_until_a_tick_arrives(stage, backup):
    add(**every(1))
    assert due() == about("2031-01-10T13:00Z")
    go_to(stage, "2031-01-10T13:04Z")
    assert state("backup") == "new"
    go_to(stage, "2031-01-10T13:06Z")
    assert state("backup") == "overdue"
    stage.call(backup, "another job")
    assert state("backup") == "overdue"
    stage.tick(backup)
    assert (state("backup"), due()) == ("ok", about("2031-01-10T14:06Z"))


def test_a_tick_that_has_to_wait_has_arrived(stage, backup):
    add(**every(1))
    stage.start(stage.task("sync", max_hold=DAY))
    stage.pass_time(2 * HOUR)
    stage.tick(backup)
    assert state("backup") == "waiting"


def test_what_beat_says_it_has_sent_hides_nothing(stage, backup):
    schedule = add(**every(1))
    for _ in range(2):
        stage.pass_time(HOUR)
        beat_sends(schedule)
    assert state("backup") == "overdue"


def test_a_schedule_from_before_the_app_starts_from_beats_record(stage, backup):
    sent = timezone.now() - timedelta(hours=3)
    PeriodicTask.objects.bulk_create(
        [PeriodicTask(name=NAME, task="backup", last_run_at=sent, **every(1))]
    )
    with transaction.atomic():  # as under ATOMIC_REQUESTS
        assert state("backup") == "overdue"
    beat_sends(PeriodicTask.objects.get())
    assert state("backup") == "overdue"


def test_a_crontab_follows_its_own_time_zone(stage, backup):
    add(**cron("30", "3", "Asia/Kolkata"))
    assert due() == moment("2031-01-10T22:00Z")
    go_to(stage, "2031-01-10T22:06Z")
    assert state("backup") == "overdue"
    stage.tick(backup)
    assert due() == moment("2031-01-11T22:00Z")


def test_a_crontab_that_never_fires_does_not_look_healthy(stage, backup):
    add(**cron("0", "0", day_of_month="30", month_of_year="2"))
    assert (state("backup"), due()) == ("unknown", None)


def test_a_solar_schedule(stage, backup):
    add(solar=SolarSchedule.objects.create(event="sunrise", latitude=51.5, longitude=0))
    sunrise = due()
    assert moment("2031-01-11T07:55Z") < sunrise < moment("2031-01-11T08:15Z")
    stage.pass_time(sunrise - now() + 1)
    stage.tick(backup)
    assert due() == pytest.approx(sunrise + DAY, abs=120)
    stage.pass_time(DAY + HOUR)
    assert state("backup") == "overdue"


@pytest.mark.parametrize(
    "rhythm",
    [
        lambda: clocked("2031-01-10T15:00Z"),
        lambda: {**every(3), "one_off": True},
        lambda: {**cron("0", "15"), "one_off": True},
    ],
    ids=["clocked", "interval", "crontab"],
)
def test_a_one_off_is_owed_once(stage, backup, rhythm):
    add(**rhythm())
    stage.tick(backup)  # hours before its time
    assert due() == about("2031-01-10T15:00Z")
    go_to(stage, "2031-01-10T15:10Z")
    assert state("backup") == "overdue"
    stage.tick(backup)
    stage.pass_time(9 * DAY)
    assert (state("backup"), due()) == ("ok", None)


@pytest.mark.parametrize(
    ("rhythm", "first"),
    [(lambda: every(1), "2031-01-20T09:30Z"), (lambda: cron("0", "3"), "2031-01-21T03:00Z")],
    ids=["interval", "crontab"],
)
def test_nothing_is_owed_before_the_start_time(stage, backup, rhythm, first):
    add(**rhythm(), start_time=datetime.fromisoformat("2031-01-20T09:30Z"))
    go_to(stage, first)
    assert (state("backup"), due()) == ("new", moment(first))
    stage.pass_time(400)
    assert state("backup") == "overdue"


def test_a_start_time_does_not_bring_a_running_interval_forward(stage, backup):
    schedule = add(**every(24))
    stage.tick(backup)
    schedule.start_time = timezone.now() + timedelta(hours=1)
    schedule.save()
    assert due() == about("2031-01-11T12:00Z")


def test_an_expired_schedule_is_as_good_as_disabled(stage, backup):
    add(**every(1), expires=timezone.now() + timedelta(minutes=100))
    stage.pass_time(90 * 60)
    assert state("backup") == "overdue"
    stage.pass_time(20 * 60)
    assert (state("backup"), due()) == ("new", None)


def test_each_schedule_of_a_task_is_owed_its_own_ticks(stage, backup):
    add(**every(1))
    add("nightly", args="[1]", **cron("0", "14"))
    add("off", **every(1), enabled=False)
    add("another task's", task="BACKUP", **every(1))
    go_to(stage, "2031-01-10T14:30Z")
    stage.tick(backup)
    task = read_status().task("backup")
    assert [f.detail for f in task.findings if f.state == "overdue"] == ["nightly"]
    assert [schedule.name for schedule in task.facts.schedules] == [NAME, "nightly", "off"]


def test_a_new_rhythm_is_owed_nothing_from_before_it_but_another_edit_changes_nothing(
    stage, backup
):
    schedule = add(**every(24))
    stage.pass_time(5 * HOUR)
    schedule.interval.every = 1
    schedule.interval.save()
    assert (state("backup"), due()) == ("new", about("2031-01-10T18:00Z"))
    stage.pass_time(2 * HOUR)
    schedule.description = "edited"
    schedule.save()
    assert state("backup") == "overdue"


@pytest.mark.parametrize(
    ("off", "on"), [("disable_tasks", "enable_tasks"), ("toggle_tasks", "toggle_tasks")]
)
def test_time_spent_disabled_in_bulk_is_not_late(stage, backup, monkeypatch, off, on):
    beat_sends(add(**every(1)))
    stage.tick(backup)
    admin_action(off, monkeypatch)
    tracking.reconcile()
    stage.pass_time(9 * DAY)
    assert (state("backup"), due()) == ("ok", None)
    admin_action(on, monkeypatch)
    assert state("backup") == "ok"
    stage.pass_time(2 * HOUR)
    assert state("backup") == "overdue"


def test_a_schedule_created_disabled_is_not_late_when_enabled_in_bulk(stage, backup, monkeypatch):
    add(**every(1), enabled=False)
    stage.pass_time(9 * DAY)
    admin_action("enable_tasks", monkeypatch)
    assert state("backup") == "new"


@pytest.mark.parametrize("wrong", [{"minute": "61"}, {"hour": "x"}, {"timezone": "Mars/Olympus"}])
def test_a_schedule_that_cannot_be_read_makes_only_its_task_unknown(stage, backup, wrong):
    stage.task("sync")
    add(**cron("0", "3"))
    ((column, value),) = wrong.items()
    with connection.cursor() as cursor:
        column = connection.ops.quote_name(column)
        cursor.execute(f"UPDATE django_celery_beat_crontabschedule SET {column} = %s", [value])
    assert (state("backup"), state("sync")) == ("unknown", "new")
    assert NAME in read_status().task("backup").findings[0].detail
    PeriodicTask.objects.update(enabled=False)
    assert state("backup") == "new"


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
def test_without_use_tz_naive_times_mean_what_they_mean_to_beat(stage, backup, settings, zone):
    settings.USE_TZ, settings.DJANGO_CELERY_BEAT_TZ_AWARE, settings.TIME_ZONE = False, False, zone
    once = add("once", **clocked("2031-01-12T15:00"))
    assert due() == once.schedule.clocked_time.timestamp() == moment("2031-01-12T15:00Z")
    once.delete()

    add(**every(1))
    # East of Greenwich, beat misreads the time of creation, and sends the first tick that late.
    assert due() == about("2031-01-10T22:00Z" if zone == "Asia/Tokyo" else "2031-01-10T13:00Z")
    go_to(stage, "2031-01-10T22:00Z")
    stage.tick(backup)
    go_to(stage, "2031-01-10T23:04Z")
    assert state("backup") == "ok"
    go_to(stage, "2031-01-10T23:07Z")
    assert state("backup") == "overdue"


def test_a_thousand_schedules_cost_as_many_queries_as_one(stage, backup, monkeypatch):
    statements, flush = [], Session.flush

    def counting(session):
        statements.extend(session._queued)
        return flush(session)

    def cost():
        tracking.reconcile()
        statements.clear()
        with CaptureQueriesContext(connection) as queries:
            found = read_status().task("backup").facts.schedules
            tracking.reconcile()
        return len(found), len(queries) + len(statements)

    monkeypatch.setattr(Session, "flush", counting)
    add(**every(1))
    _, one = cost()
    rhythms = [every(2), *(cron(str(minute), "3") for minute in range(20))]
    PeriodicTask.objects.bulk_create(
        PeriodicTask(name=str(n), task="backup", **rhythms[n % len(rhythms)]) for n in range(999)
    )
    assert cost() == (1000, one)


# What becomes of a parked tick.


@pytest.fixture
def holder(stage, backup):
    return stage.start(stage.task("sync"))


@pytest.mark.parametrize(
    "switch_off",
    [
        lambda schedule, _: disable(schedule),
        lambda schedule, _: schedule.delete(),
        lambda schedule, _: schedule.interval.delete(),
        lambda *_: PeriodicTask.objects.all().delete(),
        lambda _, monkeypatch: admin_action("disable_tasks", monkeypatch),
        lambda _, monkeypatch: admin_action("toggle_tasks", monkeypatch),
        lambda *_: (PeriodicTask.objects.update(enabled=False), tracking.reconcile()),
    ],
    ids=["save", "delete", "cascade", "bulk delete", "bulk disable", "toggle", "unannounced"],
)
def test_switching_a_schedule_off_stops_its_tick(stage, backup, holder, switch_off, monkeypatch):
    schedule = add(**every(1))
    tick = stage.tick(backup)
    switch_off(schedule, monkeypatch)
    assert streak("backup") is None
    assert PastStreak.objects.get().how == "disabled"
    assert runs_after_release(stage, holder) == 0
    stage.pass_time(HOUR + 1)
    assert (tick.state, state("backup")) == ("REVOKED", "new")


def test_other_calls_and_other_schedules_keep_their_place(stage, backup, holder):
    schedule = add(**every(1))
    add("nightly", **every(24))
    stage.tick(backup)
    stage.tick(backup, headers={"periodic_task_name": "nightly"})
    stage.tick(backup, headers={"periodic_task_name": "from another scheduler"})
    stage.call(backup)
    disable(schedule)
    assert streak("backup").count == 4
    assert runs_after_release(stage, holder) == 3


def test_a_change_that_is_rolled_back_drops_nothing(stage, backup, holder):
    schedule = add(**every(1))
    stage.tick(backup)
    with transaction.atomic():
        disable(schedule)
        transaction.set_rollback(True)
    assert runs_after_release(stage, holder) == 1


def test_a_one_off_that_beat_disables_keeps_its_tick(stage, backup, holder):
    from django_celery_beat.schedulers import ModelEntry

    schedule = add(**clocked("2031-01-10T12:00Z"), total_run_count=1)
    stage.tick(backup)
    ModelEntry(schedule, app=stage.app).is_due()
    assert not PeriodicTask.objects.get().enabled
    assert runs_after_release(stage, holder) == 1


@pytest.mark.parametrize("disabled_first", [True, False])
def test_cleaning_up_a_spent_one_off_keeps_its_tick(stage, backup, holder, disabled_first):
    schedule = add(**clocked("2031-01-10T12:00Z"))
    stage.tick(backup)
    if disabled_first:
        disable(schedule)
    schedule.delete()
    stage.pass_time(2 * HOUR)
    assert runs_after_release(stage, holder) == 1
    assert not ScheduleState.objects.exists()


def test_a_disabled_schedule_can_still_be_run_by_hand(stage, backup, holder):
    disable(add(**every(1)))
    stage.tick(backup)
    assert runs_after_release(stage, holder) == 1


def test_a_renamed_schedule_keeps_its_tick_and_its_clock(stage, backup, holder):
    schedule = add(**every(1))
    stage.tick(backup)
    beat_sends(schedule)
    stage.pass_time(200)
    schedule.name = "renamed"
    schedule.save()
    assert due() == about("2031-01-10T13:00Z")
    assert Call.objects.get(task="backup").schedule == ScheduleState.objects.get().name == "renamed"
    assert runs_after_release(stage, holder) == 1


def test_disabling_ends_a_streak_that_a_failed_run_left_open(stage, holder):
    schedule = add(task="fragile", **every(1))
    fragile = stage.task("fragile", lambda: 1 / 0)
    stage.tick(fragile, headers={"periodic_task_name": NAME})
    holder.end()
    stage.work()
    assert streak("fragile")
    disable(schedule)
    assert streak("fragile") is None


def test_an_entry_that_no_beat_has_ever_loaded_is_overdue(stage, backup):
    stage.app.conf.beat_scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    stage.app.conf.beat_schedule = {NAME: {"task": "backup", "schedule": DAY}}
    call_command("migrate", verbosity=0)
    assert state("backup") == "new"
    stage.pass_time(301)
    assert state("backup") == "overdue"
    PeriodicTask.objects.create(name=NAME, task="backup", **every(24))
    assert state("backup") == "new"
