"""Parking, waking, grants, duplicates and expiry."""

import gc

import pytest
from billiard.einfo import Traceback
from celery import Task
from celery.exceptions import Reject, TaskRevokedError

from maintenance import Defer, LeasedTask
from maintenance.celery import messages, routing
from maintenance.exceptions import StoreUnavailableError
from maintenance.models import Call, Claim, Message, Run
from maintenance.store import holds
from maintenance.store.sweeping import cancel_revoked

from .stage import state, streak


def test_a_parked_call_holds_no_message_and_is_sent_at_the_release(stage):
    holder = stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup"))
    stage.pass_time(3000)
    assert not stage.messages()

    holder.end()
    assert [message.headers["id"] for message in stage.messages()] == [result.id]
    stage.work()
    assert result.get() == "backup done"
    assert [model.objects.count() for model in (Call, Claim, Message)] == [0, 0, 0]


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_deferral_leaves_no_traceback_for_the_garbage_collector(stage, by_itself):
    def body():
        raise Defer("not-yet", retry_after=60)

    def tracebacks():
        return sum(type(each) is Traceback for each in gc.get_objects())

    if not by_itself:
        stage.start(stage.task("sync"))
    task = stage.task("backup", body)
    stage.call(task)
    gc.disable()
    try:
        before = tracebacks()
        stage.call(task)
        assert (tracebacks(), streak("backup").waiting) == (before, 2)
    finally:
        gc.enable()


def test_the_body_sees_the_request_as_it_was_first_sent(stage):
    def body(*args, **kwargs):
        request = stage.app.tasks["report"].request
        return [list(args), list(kwargs.items()), request.headers, request.expires, request.retries]

    report = stage.task("report", body)
    options = {"headers": {"tenant": "a"}, "expires": "2099-01-01T00:00:00+00:00", "retries": 2}
    plain = stage.call(report, 1, [2], kwargs={"z": 1, "a": 2}, **options)
    holder = stage.start(stage.task("sync"))
    deferred = stage.call(report, 1, [2], kwargs={"z": 1, "a": 2}, **options)
    holder.end()
    stage.work()
    assert deferred.get() == plain.get()


def test_a_deferred_call_runs_nothing_of_a_projects_base_class(stage):
    seen = []

    class ProjectTask(Task):
        def before_start(self, *_):
            seen.append("before_start")

        def __call__(self, *args, **kwargs):
            seen.append("__call__")
            return super().__call__(*args, **kwargs)

    class Guarded(LeasedTask, ProjectTask):
        pass

    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup", base=Guarded))
    assert seen == []
    holder.end()
    stage.work()
    assert seen == ["before_start", "__call__"]


def test_a_lost_wake_is_sent_again(stage):
    holder = stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup"))
    holder.end()
    assert len(stage.lose()) == 1
    stage.pass_time(6)
    stage.work()
    assert result.get() == "backup done"


def test_a_wake_that_the_broker_refuses_is_sent_again(stage, monkeypatch):
    def refuse(*_):
        raise ConnectionError

    holder = stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup"))
    with monkeypatch.context() as patch:
        patch.setattr(messages, "send_again", refuse)
        holder.end()
    assert holder.result.state == "SUCCESS"
    stage.pass_time(1.1)
    stage.work()
    assert result.get() == "backup done"


def test_repeated_messages_run_nothing_and_change_no_state(stage):
    backup = stage.task("backup", lambda: 1 / 0)
    holder = stage.start(stage.task("sync"))
    result = backup.delay()
    original = stage.messages()
    stage.execute(original * 2)
    assert streak("backup").count == 1
    holder.end()
    wake = stage.messages()
    stage.execute(wake * 2 + original)
    assert (stage.runs, result.state) == (["sync", "backup"], "FAILURE")


def test_a_message_that_the_body_puts_back_runs_again(stage):
    def body():
        if len(stage.runs) == 1:
            raise Reject(requeue=True)

    result = stage.task("backup", body, acks_late=True).delay()
    stage.execute(stage.messages() * 3)
    assert (stage.runs, result.state) == (["backup"] * 2, "SUCCESS")


@pytest.mark.parametrize(("hold_is_lost", "runs"), [(False, 1), (True, 2)])
def test_a_redelivery_during_the_run_runs_only_if_the_hold_turns_out_lost(
    stage, hold_is_lost, runs
):
    held = stage.expect(stage.task("backup", acks_late=True, lease_ttl=60))
    message = stage.messages()
    stage.run_held(held, message)
    stage.execute(message)
    if hold_is_lost:
        held.die()
        stage.pass_time(61)
    held.end()
    stage.work()
    assert (len(stage.runs), held.result.state, state("backup")) == (runs, "SUCCESS", "ok")


def test_a_lost_run_is_not_repeated_unless_celery_asks(stage):
    held = stage.start(stage.task("backup", lease_ttl=60))
    held.die()
    stage.pass_time(61)
    assert (stage.messages(), state("backup")) == ([], "failing")


def test_an_unclaimed_grant_lapses_and_the_next_lasts_twice_the_delay(stage):
    slow, sync = stage.task("slow", max_wait=1), stage.task("sync")
    holder = stage.start(sync)
    result = stage.call(slow, queue="slow-" + stage.queue)
    second = stage.expect(sync)
    stage.work()
    holder.end()
    (first_wake,) = stage.lose("slow-" + stage.queue)

    stage.pass_time(6)
    assert streak("slow").reason == "no-worker"
    stage.run_held(second, stage.messages())
    stage.pass_time(24)
    stage.execute([first_wake])
    third = stage.call(sync)
    second.end()

    stage.pass_time(55)
    assert (stage.messages(), third.state) == ([], "DEFERRED")
    stage.work("slow-" + stage.queue)
    assert result.get() == "slow done"


def test_a_call_that_expires_while_parked_is_revoked_and_still_counts_as_waiting(stage):
    holder = stage.start(stage.task("sync"))
    backup = stage.task("backup", max_wait=100)
    chained = (backup.si().set(expires=50) | backup.si()).delay()
    stage.work()
    stage.pass_time(101)
    holder.end()
    stage.work()
    assert (chained.parent.state, chained.state, stage.runs) == ("REVOKED", "REVOKED", ["sync"])
    with pytest.raises(TaskRevokedError, match="expired"):
        chained.parent.get()
    assert state("backup") == "starved"


def test_a_wake_cannot_overtake_the_deferred_state(stage, monkeypatch):
    holder = stage.start(stage.task("sync"))
    allow_wake, sent_early = holds.allow_wake, []

    def release_first(call):
        holder.end()
        sent_early.extend(stage.messages())
        return allow_wake(call)

    monkeypatch.setattr(holds, "allow_wake", release_first)
    result = stage.call(stage.task("backup"))
    assert (sent_early, len(stage.messages())) == ([], 1)
    stage.work()
    assert result.state == "SUCCESS"


def test_a_call_is_woken_through_the_app_that_parked_it(new_stage):
    one, other = new_stage(), new_stage()
    holder = one.start(one.task("sync"))
    result = other.call(other.task("backup"))
    holder.end()
    assert not one.messages()
    other.work()
    assert result.get() == "backup done"


def test_a_call_that_replaces_itself_is_no_duplicate_of_itself(stage):
    def body(left):
        task = stage.app.tasks["countdown"]
        return task.replace(task.s(left - 1)) if left else "zero"

    result = stage.call(stage.task("countdown", body), 2)
    stage.work()
    assert result.get() == "zero"
    assert list(Run.objects.values_list("result", flat=True)) == ["succeeded"] * 3


def test_a_redelivered_message_does_not_revive_a_revoked_call_or_a_replaced_tick(stage):
    backup = stage.task("backup")
    holder = stage.start(stage.task("sync"))
    revoked = backup.apply_async(ignore_result=True)
    backup.apply_async(headers={"periodic_task_name": "backup schedule"})
    originals = stage.messages()
    stage.work()
    cancel_revoked([revoked.id])
    stage.tick(backup)
    holder.end()
    stage.work()

    for message in originals:
        message.delivery_info["redelivered"] = True
    stage.execute(originals)
    assert stage.runs == ["sync", "backup"]
    stage.pass_time(86401)
    assert [model.objects.count() for model in (Call, Message)] == [0, 0]


@pytest.mark.parametrize(("committed", "runs"), [(True, 1), (False, 0)])
def test_a_bounced_wake_repeats_only_a_hold_that_it_took_itself(
    stage, monkeypatch, committed, runs
):
    holder = stage.start(stage.task("sync"))
    held = stage.expect(stage.task("backup", lease_ttl=60))
    stage.work()
    holder.end()
    wake, arrive = stage.messages(), holds.arrive

    def without_a_reply(*args, **kwargs):
        if committed:
            arrive(*args, **kwargs)
        raise StoreUnavailableError

    with monkeypatch.context() as patch:
        patch.setattr(holds, "arrive", without_a_reply)
        stage.execute(wake)
    bounced = stage.lose()
    if not committed:  # the wake is sent again, that one gets the hold, and its process dies
        stage.pass_time(6)
        stage.run_held(held, stage.messages())
        held.die()
    stage.runs.clear()
    stage.execute(bounced)
    stage.pass_time(61)
    if committed:
        held.may_end.set()
    stage.work()
    assert len(stage.runs) == runs


def test_a_wake_that_cannot_be_sent_holds_up_no_other(stage, monkeypatch):
    def send_again(app, message, stamps, real=messages.send_again):
        if message.headers["task"] == "stranded":
            raise KeyError
        real(app, message, stamps)

    holder = stage.start(stage.task("sync", lease=["a", "b"]))
    stage.call(stage.task("stranded", lease="a", max_wait=1))
    result = stage.call(stage.task("backup", lease="b"))
    monkeypatch.setattr(messages, "send_again", send_again)
    holder.end()
    stage.work()
    assert result.state == "SUCCESS"


def test_one_long_outage_does_not_earn_a_grant_of_hours(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("orphan", max_wait=1))
    holder.end()
    oldest_wake = stage.lose()
    stage.pass_time(8 * 3600)
    stage.lose()
    holder = stage.start(stage.app.tasks["sync"])
    stage.execute(oldest_wake)
    backup = stage.call(stage.task("backup"))
    holder.end()
    stage.lose()
    stage.pass_time(601)
    assert backup.id in [message.headers["id"] for message in stage.messages()]


def test_a_rate_limited_call_is_not_woken_again_while_it_waits_for_its_token(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup", rate_limit="1/m"))
    holder.end()
    stage.pass_time(61)
    assert (len(stage.messages()), streak("backup").reason) == (1, "rate-limited")


def test_a_wake_that_awaits_its_token_keeps_no_lease_and_still_gets_a_turn(stage):
    sync = stage.task("sync")
    holder = stage.start(sync)
    limited = stage.call(stage.task("backup", rate_limit="1/m", max_wait=1))
    rival = stage.expect(sync)
    stage.work()
    holder.end()
    held_back = stage.lose()
    stage.pass_time(6)
    stage.run_held(rival, stage.messages())

    stage.pass_time(54)
    stage.execute(held_back)
    rival.end()
    assert not stage.messages()  # a wake sent now would wait for the next token
    stage.pass_time(61)
    stage.work()
    assert limited.state == "SUCCESS"


def test_within_a_job_priority_decides_as_the_broker_counts_it(stage, monkeypatch):
    order = []
    export = stage.task("export", order.append)
    for driver in ("redis", "amqp"):
        monkeypatch.setattr(routing, "driver_of", lambda app, driver=driver: driver)
        holder = stage.start(stage.task("sync"))
        for priority in (3, 9, 0):
            stage.call(export, priority, priority=priority)
        holder.end()
        stage.work()
    assert order == [0, 3, 9, 9, 3, 0]


def test_a_woken_call_is_no_child_of_the_task_that_woke_it(stage):
    holder = stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup"))
    holder.end()
    (wake,) = stage.messages()
    assert (wake.headers["parent_id"], wake.headers["root_id"]) == (None, result.id)


def test_a_woken_call_that_fails_at_the_gate_is_not_woken_again(stage):
    names = ["heavy"]
    holder = stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup", lease=names.pop))
    holder.end()
    stage.work()
    assert (result.state, state("backup"), Call.objects.count()) == ("FAILURE", "failing", 0)
