"""What a schedule owes, and its parked tick, through edits and deploys."""

import json

import pytest

pytest.importorskip("django_celery_beat")

from django.contrib import admin
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django_celery_beat.models import PeriodicTask

from maintenance.beat import periodic_tasks, tracking
from maintenance.models import Call, PastStreak
from maintenance.status.current import read_status
from maintenance.store import registry
from tests.contract.stage import state, streak

from .command_tools import maintenance
from .schedule_tools import (
    DAY,
    HOUR,
    NAME,
    about,
    add,
    beat_sends,
    cron,
    disable,
    due,
    edit,
    every,
    recreate,
    runs_after_release,
)
from .test_alerts import sweep
from .watched import go_to, now

pytestmark = pytest.mark.usefixtures("django_on_stage_time")


@pytest.fixture
def backed_up():
    return []


@pytest.fixture
def backup(stage, backed_up):
    def body(database="main"):
        if database == "missing":
            raise LookupError
        backed_up.append(database)

    go_to(stage, "2031-01-10T12:00Z")
    return stage.task("backup", body, max_wait=300)


@pytest.fixture
def holder(stage, backup):
    return stage.start(stage.task("sync", max_hold=9 * DAY))


def in_one_transaction(schedule):
    with transaction.atomic():
        recreate(schedule)


def created_before_deleted(schedule):
    add("new name", interval=schedule.interval, crontab=schedule.crontab)
    schedule.delete()


EDITS = {
    "recreate": recreate,
    "recreate atomically": in_one_transaction,
    "recreate under a new name": lambda schedule: recreate(schedule, name="new name"),
    "create, then delete": created_before_deleted,
    "disable, and add a copy": lambda s: (disable(s), add("new name", crontab=s.crontab)),
    "retime": lambda schedule: edit(schedule, **cron("0", "2")),
    "rename and retime": lambda schedule: edit(schedule, name="new name", **cron("0", "2")),
    "off and on": lambda schedule: (disable(schedule), edit(schedule, enabled=True)),
}
each_edit = pytest.mark.parametrize("change", EDITS.values(), ids=list(EDITS))


def overdue(task="backup"):
    return [finding for finding in read_status().task(task).findings if finding.state == "overdue"]


def next_tick(stage, task, *args, **options):
    name = PeriodicTask.objects.get(enabled=True).name
    return stage.tick(task, *args, headers={"periodic_task_name": name}, **options)


@each_edit
@pytest.mark.parametrize("edited_at", ["03:02", "09:00"])
def test_a_missed_tick_is_owed_until_one_arrives(stage, backup, change, edited_at):
    schedule = add(**cron("0", "3"))
    go_to(stage, f"2031-01-11T{edited_at}Z")
    change(schedule)
    go_to(stage, "2031-01-11T09:01Z")
    assert (state("backup"), due()) == ("overdue", about("2031-01-11T03:00Z"))
    next_tick(stage, backup)
    assert state("backup") == "ok"


def test_a_recreation_that_sends_no_signal_hides_nothing(stage, backup):
    schedule = add(**cron("0", "3"))
    stage.pass_time(DAY)
    schedule.delete()
    PeriodicTask.objects.bulk_create([PeriodicTask(name="new", task="backup", **cron("0", "3"))])
    assert state("backup") == "overdue"


def test_a_weekly_interval_recreated_every_three_days_alarms_after_two_weeks(stage, backup):
    schedule, seen = add(**every(7 * 24)), []
    for _ in range(6):
        stage.pass_time(3 * DAY)
        schedule = recreate(schedule)
        seen.append(state("backup"))
    assert seen == ["new"] * 4 + ["overdue"] * 2
    assert due() == about("2031-01-24T12:00Z")


def test_a_description_edit_puts_off_only_what_beat_has_not_sent_yet(stage, backup):
    schedule = add(**every(1))
    stage.pass_time(HOUR / 2)
    edit(schedule, description="one")
    assert due() == about("2031-01-10T13:30Z")
    stage.pass_time(HOUR)
    beat_sends(schedule)
    assert due() == about("2031-01-10T13:30Z")
    stage.tick(backup)
    stage.pass_time(HOUR / 2)
    edit(schedule, description="two")
    assert due() == about("2031-01-10T14:30Z")
    edit(schedule, **every(2))
    assert due() == about("2031-01-10T15:30Z")


def test_time_spent_off_does_not_count_towards_twice_the_period(stage, backup):
    schedule = add(**cron("*/5", "*"))
    disable(schedule)
    stage.pass_time(50 * 60)
    edit(schedule, enabled=True)
    assert state("backup") == "new"


def test_a_call_by_hand_clears_its_own_job_even_before_the_first_tick(stage, backup):
    add(args='["orders"]', **every(1))
    add("users", args='["users"]', **every(1))
    stage.pass_time(2 * HOUR)
    assert {finding.job.name for finding in overdue()} == {NAME, "users"}
    stage.call(backup, kwargs={"database": "orders"})
    assert [finding.job.name for finding in overdue()] == ["users"]
    stage.pass_time(2 * HOUR)
    assert len(overdue()) == 2


def test_a_success_under_the_same_key_clears_it(stage, backup):
    job = stage.task("job", lambda path, note="": None, key="{path}", max_wait=300)
    add(task="job", args='["a"]', **every(1))
    stage.pass_time(2 * HOUR)
    stage.call(job, "b")
    assert [finding.job.name for finding in overdue("job")] == ["a"]
    stage.call(job, "a", "by hand")
    assert state("job") == "ok"


def test_an_operator_clears_it_for_one_period(stage, backup):
    schedule = add(**every(1))
    stage.pass_time(2 * HOUR)
    recreate(schedule)
    maintenance("forget", "backup")
    assert (state("backup"), due()) == ("new", about("2031-01-10T15:00Z"))


def test_what_release_0_1_recorded_as_late_stays_late(stage, backup):
    schedule = add(**every(1))
    add("off", args="[1]", enabled=False, **every(1))
    call_command("migrate", "maintenance", "0001_initial", verbosity=0)
    models = MigrationLoader(connection).project_state(("maintenance", "0001_initial")).apps
    rows = models.get_model("maintenance", "Schedule").objects
    rows.filter(name=NAME).update(timing="a" * 32, watched_since=now(), arrived_at=now())
    rows.filter(name="off").update(timing="", watched_since=now())
    stage.pass_time(2 * HOUR, sweep=False)
    PeriodicTask.objects.update(enabled=True, date_changed=schedule.date_changed)
    call_command("migrate", "maintenance", verbosity=0)
    recreate(schedule)
    assert [finding.detail for finding in overdue()] == [NAME]


# Parked ticks.


@each_edit
@pytest.mark.parametrize("another_tick", [False, True])
def test_a_parked_tick_and_its_streak_survive(stage, backup, holder, change, another_tick):
    schedule = add(**cron("0", "3"))
    stage.tick(backup)
    tick, before = stage.tick(backup), streak("backup")
    stage.pass_time(100)
    change(schedule)
    after = streak("backup")
    assert (after.deferred_since, after.count) == (before.deferred_since, 2)
    assert not PastStreak.objects.exists()
    tick = next_tick(stage, backup) if another_tick else tick
    assert runs_after_release(stage, holder) == 1
    assert (tick.state, state("backup")) == ("SUCCESS", "ok")


@pytest.mark.parametrize(("minutes", "runs", "then"), [(59, 1, "overdue"), (61, 0, "new")])
@pytest.mark.parametrize("swept", [True, False])
def test_all_is_back_only_within_an_hour(stage, backup, holder, minutes, runs, then, swept):
    schedule = add(**every(1))
    stage.tick(backup)
    stage.pass_time(2 * HOUR)
    schedule.delete()
    assert state("backup") == "new"
    stage.pass_time(minutes * 60, sweep=swept)
    recreate(schedule)
    assert ("overdue" if overdue() else state("backup")) == then
    assert runs_after_release(stage, holder) == runs


def test_a_wake_on_its_way_does_not_start_a_suspended_tick(stage, backup, holder):
    schedule = add(**every(1))
    stage.tick(backup)
    holder.end()
    disable(schedule)
    stage.work()
    assert stage.runs == ["sync"]
    edit(schedule, enabled=True)
    stage.work()
    assert stage.runs == ["sync", "backup"]


@pytest.mark.parametrize("back_first", [True, False])
def test_a_tick_behind_its_running_twin_is_still_not_needed(stage, back_first):
    task = stage.task("backup")
    schedule = add(**every(1))
    running = stage.start(task, headers={"periodic_task_name": NAME})
    tick = stage.tick(task)
    schedule.delete()
    for step in [running.end, lambda: recreate(schedule)][:: -1 if back_first else 1]:
        step()
    stage.work()
    assert (stage.runs, tick.state) == (["backup"], "REVOKED")


@pytest.mark.parametrize("another_tick", [False, True])
@pytest.mark.parametrize("how", [edit, recreate])
@pytest.mark.parametrize(
    "fields",
    [{"args": '["orders"]'}, {"queue": "moved"}, {"task": "other"}, {"headers": '{"tenant": 1}'}],
    ids=lambda fields: next(iter(fields)),
)
def test_after_an_edit_one_tick_runs_as_edited(
    stage, backup, holder, backed_up, fields, how, another_tick
):
    other = stage.task("other", lambda: backed_up.append("other"))
    schedule = add(**every(1))
    old, since = stage.tick(backup), streak("backup").deferred_since
    if "queue" in fields:
        fields = {"queue": f"{stage.queue}-moved"}
    how(schedule, **fields)
    row = PeriodicTask.objects.get()
    stage.work(row.queue)
    if another_tick:
        options = {"queue": row.queue} if row.queue else {}
        headers = {"periodic_task_name": NAME, **json.loads(row.headers or "{}")}
        task = other if row.task == "other" else backup
        stage.tick(task, *json.loads(row.args), headers=headers, **options)
    if row.task == "backup":
        assert streak("backup").deferred_since == since
    holder.end()
    stage.work(row.queue)
    assert backed_up == [{"args": "orders", "task": "other"}.get(next(iter(fields)), "main")]
    stage.pass_time(HOUR / 2)
    assert (old.state, read_status().severity, streak("backup")) == ("REVOKED", 0, None)


@pytest.mark.parametrize("sibling_saved", [False, True])
@pytest.mark.parametrize(
    ("fields", "ran"), [({"args": '["orders"]'}, "orders"), ({"task": "other"}, "other")]
)
def test_a_tick_edited_and_disabled_in_one_save_runs_as_edited_once_it_is_back(
    stage, backup, holder, backed_up, fields, ran, sibling_saved
):
    stage.task("other", lambda: backed_up.append("other"))
    schedule, sibling = add(**every(1)), add("users", args='["users"]', **every(1))
    old = stage.tick(backup)
    edit(schedule, enabled=False, **fields)
    if sibling_saved:
        edit(sibling, description="saved meanwhile")
    assert runs_after_release(stage, holder) == 0
    edit(schedule, enabled=True)
    stage.work()
    assert (backed_up, old.state, streak("backup")) == ([ran], "REVOKED", None)


def test_a_table_reloaded_in_another_order_keeps_each_tick_with_its_schedule(
    stage, backup, holder, backed_up
):
    rows = [add(name, args=f'["{name}"]', **every(1)) for name in ("orders", "users")]
    stage.tick(backup, "orders", headers={"periodic_task_name": "orders"})
    rows[0].pk, rows[1].pk = rows[1].pk, rows[0].pk
    connection.cursor().execute(f"DELETE FROM {PeriodicTask._meta.db_table}")
    PeriodicTask.objects.bulk_create(rows)
    runs_after_release(stage, holder)
    assert backed_up == ["orders"]


def test_an_edited_tick_that_is_lost_is_owed(stage, backup, holder):
    schedule = add(**every(24))
    stage.tick(backup)
    edit(schedule, args='["orders"]')
    stage.lose()
    stage.pass_time(400)
    assert overdue()


def test_the_place_of_an_expired_tick_goes_to_the_edited_one(stage, backup, holder):
    schedule = add(**every(1))
    stage.tick(backup, expires=60)
    stage.pass_time(9 * DAY)
    schedule = recreate(schedule, name="new name", headers="{}")
    edit(schedule, headers='{"tenant": 1}')
    stage.tick(backup, headers={"periodic_task_name": "new name", "tenant": 1})
    assert runs_after_release(stage, holder) == 1
    assert (state("backup"), Call.objects.exclude(stage="dropped").count()) == ("ok", 0)


# Jobs.


def test_a_failure_moves_with_an_edit_and_the_edited_schedule_clears_it(stage, backup):
    schedule = add(args='["missing"]', **every(1))
    stage.tick(backup, "missing")
    edit(schedule, args='["orders"]')
    assert state("backup") == "failing"
    stage.tick(backup, "orders")
    assert state("backup") == "ok"


@pytest.mark.parametrize("bad", ["failing", "overdue"])
def test_an_edit_of_a_bad_jobs_arguments_is_no_recovery(stage, backup, alerts, bad):
    schedule = add(args='["missing"]', **every(1))
    if bad == "failing":
        stage.tick(backup, "missing")
    else:
        stage.pass_time(2 * HOUR)
    sweep()
    edit(schedule, args='["orders"]')
    sweep()
    stage.tick(backup, "orders")
    sweep()
    sweep()
    assert [alert.change for alert in alerts] == ["raised", "forgotten", "raised", "recovered"]
    assert alerts[0].job_id == alerts[1].job_id != alerts[2].job_id == alerts[3].job_id


def test_a_failure_that_moves_before_its_review_is_announced_once(stage, backup, alerts):
    schedule = add(args='["missing"]', **every(1))
    stage.tick(backup, "missing")
    edit(schedule, args='["orders"]')
    sweep()
    sweep()
    assert [alert.change for alert in alerts] == ["raised"]


@pytest.mark.parametrize(("error", "meanwhile"), [(None, "ok"), (LookupError(), "failing")])
def test_a_run_under_way_at_an_edit_leaves_no_alarm_that_nothing_can_clear(stage, error, meanwhile):
    backup = stage.task("backup", stale_after=2 * HOUR)
    schedule = add(**every(1))
    under_way = stage.start(backup, headers={"periodic_task_name": NAME})
    edit(schedule, args='["other"]')
    under_way.end(error)
    assert state("backup") == meanwhile
    for _ in range(3):
        stage.pass_time(HOUR)
        stage.tick(backup, "other")
    assert state("backup") == "ok"


def test_a_failure_stays_with_a_job_that_another_schedule_still_sends(stage, backup):
    schedule = add(args='["missing"]', **every(1))
    add("nightly", args='["missing"]', **every(24))
    stage.tick(backup, "missing")
    edit(schedule, args='["orders"]')
    stage.tick(backup, "orders")
    assert state("backup") == "failing"


@pytest.mark.parametrize("switch_off", [disable, PeriodicTask.delete])
@pytest.mark.parametrize("alone", [True, False])
def test_a_job_that_is_switched_off_does_not_turn_stale(stage, switch_off, alone):
    task = stage.task("backup", stale_after=DAY)
    schedule = add(args="[1]", **every(1))
    stage.tick(task, 1)
    switch_off(schedule)
    stage.pass_time(2 * DAY)
    tracking.reconcile()
    if not alone:
        stage.call(task, 2)
    assert state("backup") == "ok"


# Tasks that have gone, or have no guard.


def test_forgetting_a_renamed_task_does_not_silence_its_schedule(stage, backup):
    schedule = add(**every(1))
    stage.tick(backup)
    del stage.app.tasks["backup"]
    stage.pass_time(2 * HOUR)
    maintenance("forget", "backup")
    assert state("backup") == "overdue"
    disable(schedule)
    assert read_status().task("backup") is None


def test_a_schedule_for_a_task_that_no_worker_knows_is_visible(stage, backup):
    add(task="bakcup", **every(1))
    assert "no worker is known to have it" in maintenance("why", "bakcup").out
    stage.pass_time(3 * HOUR)
    assert state("bakcup") == "overdue"


@pytest.mark.parametrize("only_workers_import_it", [False, True])
@pytest.mark.parametrize("was_guarded", [False, True])
def test_a_task_with_no_guard_is_never_overdue(stage, was_guarded, only_workers_import_it):
    def plain():
        pass

    add(**every(1))
    if was_guarded:
        stage.tick(stage.task("backup", stale_after=HOUR))
        del stage.app.tasks["backup"]
    if only_workers_import_it:
        registry.register_unguarded(["backup"], [])
    else:
        stage.app.task(plain, name="backup", shared=False, lazy=False, typing=False)
    stage.pass_time(DAY)
    assert read_status().severity == 0
    tracking.reconcile()
    assert [task.state for task in read_status().tasks] == ["ok"] * was_guarded


def test_a_save_reads_no_schedules_of_a_task_with_no_guard(stage, backup, monkeypatch):
    registry.register_unguarded(["remind"], [])
    ours = [add(**every(1))]
    reminder = add("reminder", task="remind", **every(1))
    ours.append(add("users", args='["users"]', **every(1)))
    assert periodic_tasks.sent_by(periodic_tasks.read(["backup"])).keys() == {s.pk for s in ours}
    reads = []
    monkeypatch.setattr(periodic_tasks, "read", lambda tasks: reads.append(tasks) or [])
    edit(reminder, args="[1]")
    assert not reads


def test_a_run_from_beats_admin_is_a_call_of_the_job_and_no_tick(
    stage, backup, holder, monkeypatch
):
    add(args='["orders"]', **every(1))
    model_admin = admin.site.get_model_admin(PeriodicTask)
    monkeypatch.setattr(model_admin, "message_user", lambda *args: None)
    monkeypatch.setattr(model_admin, "celery_app", stage.app)
    monkeypatch.setattr(stage.app.loader, "import_default_modules", lambda: None)
    stage.pass_time(2 * HOUR)
    for _ in range(2):
        model_admin.run_tasks(None, PeriodicTask.objects.all())
    stage.work()
    assert state("backup") == "overdue"
    assert runs_after_release(stage, holder) == 2
    assert state("backup") == "ok"
    stage.pass_time(2 * HOUR)
    assert state("backup") == "overdue"
