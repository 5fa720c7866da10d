"""Calls that were parked before a deploy changed, renamed or unguarded their task."""

import pytest
from celery import Task, chord
from celery.schedules import crontab
from django.core.management import CommandError, call_command
from kombu.exceptions import OperationalError

from maintenance import Defer, current_hold, models
from maintenance.celery import messages
from maintenance.status.current import read_status
from maintenance.store import outbox, sweeping
from tests.operator.command_tools import maintenance

from .stage import state, streak


def deploy(stage, name, body=None, **options):
    stage.app.tasks.pop(name, None)
    return stage.task(name, body, **options)


def pause_all():
    assert maintenance("pause", "--all", "--for", "1h").code == 0


def closed_window():
    return crontab(hour=int(read_status().now // 3600 + 12) % 24)


@pytest.mark.parametrize(("old", "new"), [("heavy", "tenant-{id}"), ("tenant-{id}", "heavy")])
def test_a_backlog_runs_under_the_new_lease(stage, old, new):
    ran = []

    def sync(id, number):  # noqa: A002
        ran.append((id, number, current_hold().leases))

    task = stage.task("sync", sync, lease=old)
    pause_all()
    for number in range(10):
        stage.call(task, number % 2, number)
    deploy(stage, "sync", sync, lease=new)
    holder = stage.task("holder", lease=new.format(id=0))
    maintenance("resume", "--all")
    holding = stage.start(holder)

    stage.work()
    assert [call[0] for call in ran] == ([] if new == "heavy" else [1] * 5)
    holding.end()
    stage.work()

    for tenant in (0, 1):
        expected = [(tenant, n, (new.format(id=tenant),)) for n in range(tenant, 10, 2)]
        assert [call for call in ran if call[0] == tenant] == expected
    assert (streak("sync"), models.Claim.objects.count()) == (None, 0)


def test_a_window_that_was_removed_holds_nothing_back(stage):
    task = stage.task("backup", window=closed_window())
    calls = [stage.call(task) for _ in range(4)]
    deploy(stage, "backup")
    maintenance("sweep")
    stage.work()
    assert [call.state for call in calls] == ["SUCCESS"] * 4


@pytest.mark.parametrize("swept", [False, True])
def test_a_window_that_was_added_holds_parked_calls_back(stage, swept):
    holding, task = stage.start(stage.task("holder")), stage.task("backup")
    calls = [stage.call(task) for _ in range(4)]
    deploy(stage, "backup", window=closed_window())
    if swept:
        maintenance("sweep")
    holding.end()
    stage.work()
    assert (stage.runs, streak("backup").reason) == (["holder"], "outside-window")

    stage.pass_time(12 * 3600)
    stage.work()
    assert [call.state for call in calls] == ["SUCCESS"] * 4


def test_a_new_max_wait_reorders_the_queue_and_moves_the_alarm(stage):
    holding = stage.start(stage.task("holder"))
    stage.call(stage.task("sync"))
    stage.call(stage.task("backup"))
    deploy(stage, "backup", max_wait=10)
    maintenance("sweep")
    stage.pass_time(11)
    assert (state("backup"), state("sync")) == ("starved", "waiting")
    holding.end()
    stage.work()
    assert stage.runs == ["holder", "backup", "sync"]


def test_a_sweep_fills_the_slots_that_were_added(stage, settings):
    task = stage.task("sync")
    stage.start(task)
    calls = [stage.call(task) for _ in range(8)]
    settings.MAINTENANCE = {"SLOTS": {"heavy": 5}}
    maintenance("sweep")
    assert [message.headers["id"] for message in stage.messages()] == [c.id for c in calls[:4]]


def rename(stage, body=None):
    del stage.app.tasks["old"]
    stage.task("new", body)
    done = maintenance("requeue", "old", "--as", "new")
    assert done.code == 0, done.error
    return done


def test_a_rename_keeps_order_arguments_and_canvas(stage, monkeypatch):
    monkeypatch.setattr(sweeping, "BATCH", 5)
    old, total = stage.task("old"), stage.task("total", sum, lease="other")
    pause_all()
    for number in range(7):
        stage.call(old, number)
    result = chord([old.s(200), old.s(300)], total.s()).apply_async()
    stage.work()
    ran = []
    done = rename(stage, lambda number: ran.append(number) or number)
    assert "Requeued 9 calls of 'old' as 'new'." in done.out
    maintenance("resume", "--all")
    stage.work()
    assert ran == [*range(7), 200, 300]
    assert (result.get(), streak("old")) == (500, None)
    assert models.Action.objects.filter(verb="requeue").count() == 1


@pytest.mark.parametrize("how", ["deferred", "retried", "lost"])
def test_a_rename_keeps_the_cursor(stage, how):
    def begin():
        current_hold().checkpoint(7)
        pause_all()
        raise Defer("later", retry_after=60) if how == "deferred" else old.retry(countdown=0)

    if how == "lost":
        old = stage.task("old", acks_late=True)
        held = stage.expect(old)
        [message] = stage.messages()
        stage.run_held(held, [message])
        held.hold.checkpoint(7)
        stage.execute([message])
        pause_all()
        maintenance("release", "heavy", "--fence", str(held.hold.fence))
        held.end()
        call = held.result
    else:
        old = stage.task("old", begin)
        call = stage.call(old, message_id="the sender's own") if how == "deferred" else old.delay()
        stage.work()
    rename(stage, lambda: current_hold().cursor)
    maintenance("resume", "--all")
    stage.work()
    assert call.get() == 7


def test_a_rename_keeps_expiry_and_ticks(stage):
    old = stage.task("old")
    pause_all()
    stage.tick(old, "expired", expires=10)
    expired, expiring = stage.call(old, expires=10), stage.call(old, expires=100)
    tick = stage.tick(old, headers={"periodic_task_name": "another"})
    stage.pass_time(11, sweep=False)
    assert "Requeued 2 calls" in rename(stage).out
    assert (expired.state, streak("old") and streak("old").waiting) == ("REVOKED", 0)
    stage.work()
    stage.tick(stage.app.tasks["new"], headers={"periodic_task_name": "another"})
    stage.pass_time(100)
    assert (expiring.state, tick.state) == ("REVOKED", "REVOKED")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["old", "--as", "nwe"], "No task 'nwe' is known here"),
        (["old", "--as", ""], "name"),
        (["old"], "No task 'old' is known here"),
        ([], "No task 'old' is known here"),
        (["odl"], "'odl'"),
        (["--as", "new"], "--as renames one task"),
    ],
)
def test_requeue_refuses_names_that_a_worker_would_discard(stage, arguments, problem):
    stage.start(stage.task("new"))
    stage.call(stage.task("old"))
    del stage.app.tasks["old"]
    done = maintenance("requeue", *arguments)
    assert (done.code, problem in done.error) == (1, True), done
    assert (stage.messages(), streak("old").waiting) == ([], 1)


@pytest.mark.parametrize("fault", ["the broker fails", "the command dies"])
def test_a_requeue_that_is_cut_short_and_repeated_runs_each_call_once(stage, monkeypatch, fault):
    ran = []
    task = stage.task("sync", ran.append)
    pause_all()
    for number in range(5):
        stage.call(task, number)
    publish = messages.publish

    def publish_two(*arguments):
        if len(stage.messages()) == 2:
            raise OperationalError("connection lost")
        publish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(messages, "publish", publish_two)
        if fault == "the command dies":
            patch.setattr(outbox, "leave_to_broker", lambda _: None)
        assert maintenance("requeue").code == 1
    assert maintenance("requeue").code == 0
    maintenance("resume", "--all")
    stage.work()
    stage.pass_time(3600)
    stage.work()
    assert ran == [0, 1, 2, 3, 4]


def test_requeue_wakes_nothing_and_keeps_the_order_across_tasks(stage):
    """Once the app is uninstalled, nothing could tell a wake from the call that it repeats."""
    holding = stage.start(stage.task("holder"))
    tasks = [stage.task("backup"), stage.task("sync")]
    calls = [stage.call(task) for task in tasks * 3]
    holding.end()
    stage.lose()

    done = maintenance("requeue")

    assert "1 call had been woken already" in done.out
    assert [message.headers["id"] for message in stage.messages()] == [call.id for call in calls]
    assert read_status().pauses == []


def test_requeue_takes_a_tick_on_standby(stage):
    task = stage.task("sync")
    stage.start(task, headers={"periodic_task_name": "sync schedule"})
    tick = stage.tick(task)
    assert maintenance("requeue", "sync").code == 0
    assert [message.headers["id"] for message in stage.messages()] == [tick.id]


def test_migrating_back_is_refused_while_calls_are_parked(stage):
    task = stage.task("sync")
    holding = stage.start(task)
    woken = stage.expect(task)
    stage.work()
    call = stage.call(task)
    pause_all()
    try:
        with pytest.raises(CommandError, match="would lose 2 parked calls"):
            call_command("migrate", "maintenance", "0001", verbosity=0)
        maintenance("resume", "--all")
        holding.end()
        stage.run_held(woken, stage.messages())
        maintenance("requeue")
        # The hold stands for one that a killed worker has left, and must not be in the way.
        call_command("migrate", "maintenance", "0001", verbosity=0)
    finally:
        call_command("migrate", "maintenance", verbosity=0)
    deploy(stage, "sync", base=Task)
    stage.work()
    assert call.get() == "sync done"
