import contextvars
import threading

import pytest
from celery.exceptions import Ignore
from django.db import connections, transaction

from maintenance import Defer, Deferred, current_hold, hold
from maintenance.celery.guard import guard_of
from maintenance.models import Call, Run
from maintenance.rules.arrivals import Arrival
from maintenance.rules.leases import Leases
from maintenance.runtime.inline import inline_call, this_process
from maintenance.runtime.nesting import environment
from maintenance.store import holds
from tests.harness import wait_until

from .stage import state, streak


def test_a_refused_direct_call_is_a_deferral_and_starves_until_the_task_runs(stage):
    backup = stage.task("backup", max_wait=60)
    holder = stage.start(stage.task("sync"))
    with pytest.raises(Deferred) as refused:
        backup()
    assert refused.value.outcome.deferred_since == streak("backup").deferred_since
    holder.end()
    stage.pass_time(61)
    assert (Call.objects.count(), state("backup")) == (0, "starved")
    assert backup() == "backup done"
    assert (streak("backup"), state("backup")) == (None, "ok")


def test_a_refused_eager_chain_fails_instead_of_going_on(stage):
    backup, after = stage.task("backup"), stage.task("after", lease="other")
    stage.start(stage.task("sync"))
    assert isinstance(backup.apply().result, Deferred)
    with pytest.raises(Deferred):
        (backup.si() | after.si()).apply()
    assert stage.runs == ["sync"]


def test_a_direct_call_does_not_jump_the_queue(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    holder.end()
    with pytest.raises(Deferred, match="queued-behind"):
        stage.task("reindex")()


def test_defer_in_a_direct_call_is_deferred(stage):
    def body():
        raise Defer("replica-lag")

    with pytest.raises(Deferred, match="replica-lag"):
        stage.task("report", body)()
    assert (streak("report").reason, Call.objects.count()) == ("replica-lag", 0)


def test_under_a_hold_of_its_lease_a_call_runs_within_that_hold(stage):
    inner = stage.task("inner", lambda: current_hold().fence)

    def outer():
        with transaction.atomic():
            in_atomic = inner()
        return [current_hold().fence, inner(), inner.apply().get(), in_atomic]

    assert len(set(stage.call(stage.task("outer", outer)).get())) == 1
    assert state("inner") == "ok"


def test_a_task_can_call_itself(stage):
    countdown = stage.task("countdown", lambda left: countdown(left - 1) if left else "zero")
    assert stage.call(countdown, 3).get() == "zero"


def test_a_nested_call_leaves_the_outer_cursor_alone(stage):
    inner = stage.task("inner", lambda: current_hold().checkpoint("inner"))

    def outer():
        current_hold().checkpoint("outer")
        inner()
        return current_hold().cursor

    assert stage.call(stage.task("outer", outer)).get() == "outer"


def test_a_nested_request_ignores_a_reservation_that_waits_for_the_outer_hold(stage):
    with hold("a"):
        both = stage.call(stage.task("both", lease=["a", "b"], max_wait=1))
        with hold(["a", "b"]) as nested:
            assert nested.leases == ("a", "b")
    stage.work()
    assert both.state == "SUCCESS"


def test_a_nested_request_does_not_ignore_a_holder(stage):
    stage.start(stage.task("sync", lease="b"))
    with hold("a"), pytest.raises(Deferred, match="lease-held"), hold("b"):
        pass


def test_a_lease_is_refused_inside_atomic(stage):
    backup = stage.task("backup")
    with transaction.atomic(), pytest.raises(RuntimeError, match="inside atomic"):
        backup()
    assert stage.runs == []


def test_a_waiting_hold_takes_its_turn_in_the_queue(stage):
    def deploy():
        with hold("heavy", name="deploy", wait=60, max_wait=100):
            stage.runs.append("deploy")
        connections.close_all()

    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("later", max_wait=3600))
    thread = threading.Thread(target=deploy)
    thread.start()
    wait_until(lambda: streak("deploy"), "it to wait")
    holder.end()
    thread.join()
    stage.work()
    assert (stage.runs, streak("deploy")) == (["sync", "deploy", "later"], None)


def test_giving_up_frees_the_place_and_keeps_the_streak(stage):
    stage.start(stage.task("sync"))
    with pytest.raises(Deferred) as refused, hold("heavy", name="deploy", wait=0.3):
        pass
    assert (refused.value.outcome.blocked_by, streak("deploy").count) == ("sync", 1)
    assert not Call.objects.filter(task="deploy").exists()


def test_a_waiter_that_dies_frees_its_place(stage):
    stage.start(stage.task("sync", lease="a"))
    spec = guard_of(stage.task("deploy")).spec
    call = inline_call(spec, Leases(("a", "b")))
    holds.arrive(Arrival(call=call, process=this_process(), patience=5), spec)
    small = stage.call(stage.task("small", lease="b"))
    assert small.state == "DEFERRED"
    stage.pass_time(6)
    stage.work()
    assert small.state == "SUCCESS"


def test_an_inherited_hold_counts_only_while_it_lasts(stage, monkeypatch):
    backup = stage.task("backup", lambda: current_hold().fence)
    parent = stage.start(stage.task("dump"))
    for name, value in environment(parent.hold).items():
        monkeypatch.setenv(name, value)
    assert backup() == parent.hold.fence

    parent.end()
    stage.start(stage.task("sync"))
    with pytest.raises(Deferred):
        backup()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("code", "result"), [(0, "succeeded"), (1, "failed")])
def test_an_exit_inside_a_hold_is_recorded_by_its_code(code, result):
    with pytest.raises(SystemExit), hold("heavy"):
        raise SystemExit(code)
    assert Run.objects.get().result == result


def test_there_is_no_current_hold_outside_one():
    with pytest.raises(RuntimeError, match="only in a guarded task"):
        current_hold()


def test_a_copied_context_does_not_carry_a_hold_past_its_end(stage):
    backup = stage.task("backup")
    with hold("heavy"):
        context = contextvars.copy_context()
    stage.start(stage.task("sync"))
    with pytest.raises(Deferred):
        context.run(backup)


@pytest.mark.parametrize("inner_lease", ["heavy", "other"])
def test_a_hold_block_shares_the_cursor_of_its_task_and_lets_defer_through(stage, inner_lease):
    def body():
        with hold(inner_lease, name="inner", max_wait=1):
            if current_hold().cursor is None:
                current_hold().checkpoint("half")
                raise Defer("later", retry_after=10)
            return current_hold().cursor

    result = stage.call(stage.task("sync", body))
    stage.pass_time(11)
    assert (result.state, streak("inner")) == ("DEFERRED", None)
    stage.work()
    assert result.get() == "half"


def test_any_turn_ends_the_wait_of_work_that_was_turned_away(stage):
    def body():
        raise Ignore

    backup = stage.task("backup", body, max_wait=60)
    holder = stage.start(stage.task("sync"))
    with pytest.raises(Deferred):
        backup()
    holder.end()
    stage.call(backup)
    stage.pass_time(61)
    assert state("backup") == "waiting"
