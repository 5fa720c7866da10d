"""Between a hand-over and its wake, the call already counts as started."""

import threading

import pytest
from django.db import connection

from maintenance import Defer, current_hold, models
from maintenance.store import database, holds, sweeping
from maintenance.store.locks import Reach
from tests.operator.command_tools import maintenance

from .stage import streak
from .test_deploys import deploy
from .test_locks import locked


def presumed():
    return models.Call.objects.filter(stage="granted", started_at__isnull=False).count()


def hand_over(stage, body=None, calls=3, **options):
    """Calls of `sync` wait behind a holder, which then ends. The first one's wake is on its way."""
    holder, sync = stage.start(stage.task("holder")), stage.task("sync", body, **options)
    results = [stage.call(sync, number) for number in range(calls)]
    holder.end()
    assert (presumed(), streak("sync").waiting) == (1, calls - 1)
    return results


def hand_over_to_a_held_call(stage):
    """As `hand_over`, with two calls. The first, once started, runs until the test ends it."""
    holder, sync = stage.start(stage.task("holder")), stage.task("sync")
    first = stage.expect(sync)
    stage.execute(stage.messages())
    stage.call(sync)
    holder.end()
    return first


def cancel(result):
    assert maintenance("cancel", result.id).code == 0


def test_the_start_goes_ahead_while_another_process_has_the_queue_lock(stage):
    first = hand_over_to_a_held_call(stage)
    with locked(Reach.QUEUE, ["other"]):
        stage.run_held(first, stage.messages())
    assert streak("sync").waiting == 1


def test_a_backlog_runs_in_order_with_growing_fences(stage):
    ran = []
    hand_over(stage, lambda number: ran.append((number, current_hold().fence)))
    stage.work()
    numbers, fences = zip(*ran, strict=True)
    assert numbers == (0, 1, 2)
    assert models.Run.objects.get(task="holder").fence < fences[0] < fences[1] < fences[2]
    assert streak("sync") is None


def test_a_rival_is_queued_behind_the_grant_and_then_finds_the_lease_held(stage):
    first = hand_over_to_a_held_call(stage)
    assert presumed() == 1

    stage.call(stage.task("backup"))
    assert (streak("backup").reason, streak("backup").blocked_by) == ("queued-behind", "sync")
    assert streak("sync").waiting == 2
    stage.run_held(first, stage.messages())
    assert (streak("backup").reason, streak("backup").blocked_by) == ("lease-held", "sync")
    assert streak("sync").waiting == 1

    first.end()
    stage.work()
    assert stage.runs == ["holder", "sync", "backup", "sync"]


def test_a_pause_takes_the_grant_back(stage):
    ran = []
    hand_over(stage, ran.append)
    maintenance("pause", "--task", "sync", "--for", "1h")
    stage.work()
    assert (ran, streak("sync").waiting, streak("sync").reason) == ([], 3, "paused")

    maintenance("resume", "--task", "sync")
    stage.work()
    assert (ran, streak("sync")) == ([0, 1, 2], None)


def test_a_cancelled_call_leaves_the_lease_to_the_next(stage):
    ran = []
    first, *_ = hand_over(stage, ran.append)
    cancel(first)
    assert streak("sync").waiting == 2
    stage.work()
    assert (ran, first.state, streak("sync")) == ([1, 2], "REVOKED", None)


def test_cancelling_the_only_call_ends_the_streak(stage):
    cancel(*hand_over(stage, calls=1))
    assert streak("sync") is None


def test_a_lapsed_call_waits_again_and_blocks_nobody(stage):
    ran = []
    hand_over(stage, ran.append)
    stage.pass_time(6)
    assert (streak("sync").waiting, streak("sync").reason) == (3, "no-worker")
    assert stage.call(stage.task("backup")).state == "SUCCESS"
    stage.work()
    assert (ran, streak("sync")) == ([0, 1, 2], None)


def test_after_a_deploy_the_call_waits_for_its_new_lease(stage):
    leases = []
    hand_over(stage, calls=1)
    other = stage.start(stage.task("other", lease="new"))
    deploy(stage, "sync", lambda _: leases.append(current_hold().leases), lease="new")
    stage.work()
    assert (leases, streak("sync").waiting, streak("sync").blocked_by) == ([], 1, "other")
    assert stage.call(stage.task("backup")).state == "SUCCESS"

    other.end()
    stage.work()
    assert (leases, streak("sync")) == ([("new",)], None)


def test_a_restore_holds_the_call_back_with_the_others(stage):
    ran = []
    hand_over(stage, ran.append)
    maintenance("restored", "mark")
    stage.work()
    assert (ran, streak("sync").waiting, streak("sync").reason) == ([], 3, "restored")

    maintenance("restored", "run")
    stage.work()
    assert (ran, streak("sync")) == ([0, 1, 2], None)


def test_a_deleted_streak_is_counted_again_without_the_call(stage):
    ran = []
    hand_over(stage, ran.append)
    models.Deferral.objects.all().delete()
    sweeping.recount_streaks()
    assert streak("sync").waiting == 2
    stage.work()
    assert (ran, streak("sync")) == ([0, 1, 2], None)


def test_a_success_on_another_lease_does_not_end_the_streak(stage):
    holder = stage.start(stage.task("holder", lease="tenant-a"))
    sync = stage.task("sync", lambda tenant: None, lease="tenant-{tenant}")
    stage.call(sync, "a")
    holder.end()
    assert stage.call(sync, "b").state == "SUCCESS"
    assert (presumed(), streak("sync").waiting) == (1, 0)
    stage.work()
    assert streak("sync") is None


def test_a_second_copy_of_the_wake_runs_nothing(stage):
    holder = stage.start(stage.task("holder"))
    first = stage.expect(stage.task("sync"))
    stage.execute(stage.messages())
    holder.end()
    wake = stage.messages()
    stage.run_held(first, wake)
    stage.execute(wake)
    first.end()
    stage.work()
    assert stage.runs == ["holder", "sync"]


def test_why_does_not_give_the_call_the_reason_of_another_job(stage):
    def body(tenant):
        raise Defer("over quota", retry_after=3600)

    holder = stage.start(stage.task("holder", lease="tenant-a"))
    sync = stage.task("sync", body, lease="tenant-{tenant}", max_wait=100)
    stage.call(sync, "a")
    stage.pass_time(200)
    stage.call(sync, "b")
    holder.end()
    said = maintenance("why", "sync").out
    assert "`tenant-a` is granted to it" in said
    assert "over quota" not in said


@pytest.mark.parametrize("options", [{}, {"key": "{tenant}"}], ids=["one job", "two jobs"])
def test_a_task_keeps_its_place_if_the_call_is_cancelled(stage, options):
    holder = stage.start(stage.task("holder"))
    sync = stage.task("sync", lambda tenant: None, max_wait=600, **options)
    first, _ = stage.call(sync, "a"), stage.call(sync, "b")
    stage.pass_time(500)
    holder.end()
    cancel(first)
    # The next grant lapses, so that both tasks ask for the lease when it is next free.
    stage.pass_time(6)
    holder = stage.start(stage.app.tasks["holder"])
    stage.work()
    stage.call(stage.task("backup", max_wait=300))
    holder.end()
    stage.work()
    assert stage.runs == ["holder", "holder", "sync", "backup"]


@pytest.mark.skipif(connection.vendor != "postgresql", reason="Only it reads rows in advance.")
def test_a_redelivered_retry_does_not_run_beside_its_wake_during_a_deploy(stage, monkeypatch):
    retry = stage.expect(stage.task("sync", lambda: stage.app.tasks["sync"].retry(countdown=0)))
    stage.execute(stage.messages())
    original = stage.lose()
    holder = stage.start(stage.task("holder"))
    stage.execute(original)
    holder.end()
    wake, was_cancelled = stage.lose(), holds._was_cancelled

    def start_on_the_old_code(tx, call):
        if tx.reader._locks.reach == Reach.QUEUE and not retry.thread:
            deploy(stage, "sync")
            with monkeypatch.context() as patch:
                # Another worker has a connection of its own.
                patch.setattr(database.main, "_lock", threading.RLock())
                patch.setattr(database.main, "_session", None)
                stage.run_held(retry, wake)
        return was_cancelled(tx, call)

    monkeypatch.setattr(holds, "_was_cancelled", start_on_the_old_code)
    deploy(stage, "sync", lambda: None, lease="new")
    stage.execute(original)
    assert retry.hold
    assert stage.runs == ["sync", "holder", "sync"]
