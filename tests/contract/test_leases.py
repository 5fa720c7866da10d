import random
import threading
import time
from functools import partial

import pytest
from celery import Task
from django.db import connection, connections, transaction

from maintenance import Deferred, LeasedTask, LeaseLost, current_hold, hold
from maintenance.exceptions import OperationError
from maintenance.models import Call, Claim, JobState, Run
from maintenance.operations import actions
from maintenance.runtime import heartbeat
from maintenance.status.current import read_status
from maintenance.store import database, holds
from maintenance.store.session import Session
from tests.harness import wait_until

from .stage import state

pytestmark = pytest.mark.django_db(transaction=True)
OPS = actions.operator("ops")


def in_threads(count, work):
    errors = []

    def run(number):
        try:
            work(number)
        except BaseException as error:
            errors.append(error)
        finally:
            connections.close_all()

    threads = [threading.Thread(target=run, args=[number]) for number in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []


@pytest.fixture
def a_connection_per_thread(monkeypatch):
    """As separate processes have. The threads of one process share a connection and take turns."""

    class OwnConnection(threading.local, database.Connection):
        pass

    monkeypatch.setattr(database, "main", OwnConnection())


@pytest.mark.usefixtures("a_connection_per_thread")
def test_twenty_first_time_contenders_give_one_winner():
    ready, all_asked, answers = threading.Barrier(20), threading.Barrier(20), []

    def contend(number):
        ready.wait()
        try:
            with hold("brand-new", name=f"contender-{number}"):
                answers.append("won")
                all_asked.wait(60)
        except Deferred as refused:
            answers.append(refused.outcome.reason)
            all_asked.wait(60)

    in_threads(20, contend)
    assert sorted(answers) == ["lease-held"] * 19 + ["won"]


@pytest.mark.usefixtures("a_connection_per_thread")
def test_slots_and_lists_exclude_and_fences_grow_under_contention(settings):
    slots = {"a": 1, "b": 1, "io": 2}
    settings.MAINTENANCE = {"SLOTS": {"io": 2}}
    inside, fences = {lease: [] for lease in slots}, {"a": [], "b": []}

    def work(number):
        choose = random.Random(number)
        for _ in range(8):
            leases = choose.sample(sorted(slots), choose.randint(1, 3))
            with hold(leases, name=f"worker-{number}", wait=120) as held:
                for lease in leases:
                    inside[lease].append(number)
                    fences.get(lease, []).append(held.fence)
                time.sleep(0.005)  # the work: long enough for an intruder to show
                for lease in leases:
                    assert len(inside[lease]) <= slots[lease]
                    inside[lease].remove(number)

    in_threads(6, work)
    assert all(seen == sorted(set(seen)) and len(seen) > 10 for seen in fences.values())
    assert Run.objects.filter(first=True, result="succeeded").count() == 48


def test_slots_come_from_an_exact_name_or_the_longest_pattern(stage, settings):
    settings.MAINTENANCE = {"SLOTS": {"t*": 9, "tenant-*": 2, "tenant-big": 1}}
    sync = stage.task("sync", lease=lambda tenant: f"tenant-{tenant}")
    stage.start(sync, "big")
    stage.start(sync, "small")
    assert [stage.call(sync, name).state for name in ("big", "small")] == ["DEFERRED", "SUCCESS"]
    stage.start(sync, "small")
    assert stage.call(sync, "small").state == "DEFERRED"


def test_an_expired_hold_is_taken_over_and_its_late_finisher_frees_nothing(stage):
    late = stage.start(stage.task("sync", lease_ttl=60))
    heartbeat.let_go(late.hold._renewal)
    successor = stage.expect(stage.task("backup"))
    stage.work()
    stage.pass_time(61)
    stage.run_held(successor, stage.messages())

    assert not holds.renew(late.hold._call)
    late.end()
    assert (late.result.state, type(late.result.info).__name__) == ("FAILURE", "LeaseLostError")
    assert successor.hold.fence > late.hold.fence
    assert list(Call.objects.values_list("task", flat=True)) == ["backup"]
    assert (Run.objects.get().result, state("sync")) == ("lost", "failing")


def test_a_late_renewal_succeeds_if_nobody_took_over(stage):
    late = stage.start(stage.task("sync", lease_ttl=60))
    heartbeat.let_go(late.hold._renewal)
    stage.pass_time(3000)
    assert [lease.state for lease in read_status().leases if lease.name == "heavy"] == ["expired"]
    assert holds.renew(late.hold._call)
    assert state("sync") == "running"
    late.end()
    assert late.result.state == "SUCCESS"


def test_a_hold_is_renewed_in_the_background():
    with hold("heavy", lease_ttl=1):
        first_expiry = Call.objects.get().held_until
        wait_until(lambda: Call.objects.get().held_until > first_expiry + 1.5, "renewals")
    assert Run.objects.get().result == "succeeded"


def test_a_forced_release_interrupts_a_sleeping_body():
    def body():
        with hold("heavy", name="deploy", lease_ttl=1) as held:
            with pytest.raises(OperationError, match="another holder"):
                actions.release("heavy", held.fence + 1, OPS)
            actions.release("heavy", held.fence, OPS)
            time.sleep(100)

    with pytest.raises(LeaseLost):
        body()
    assert list(Run.objects.values_list("result", "error")) == [("lost", "released by force")]


def test_in_a_thread_the_loss_is_raised_at_the_next_checkpoint_through_except_exception(stage):
    def body():
        actions.release("heavy", current_hold().fence, OPS)
        try:
            current_hold().checkpoint(1)
        except Exception:
            stage.runs.append("swallowed")
        stage.runs.append("went on")

    result = stage.task("sync", body, autoretry_for=(Exception,)).delay()
    in_threads(1, lambda _: stage.work())
    assert (stage.runs, result.state) == (["sync"], "FAILURE")


def test_a_rolled_back_body_does_not_roll_back_the_lease_or_its_record():
    def body():
        with hold("heavy", name="deploy"), transaction.atomic():
            raise KeyError

    with pytest.raises(KeyError):
        body()
    assert (Run.objects.get().result, Call.objects.count()) == ("failed", 0)


def test_a_read_then_write_transaction_survives_a_renewal_in_between():
    with hold("heavy", lease_ttl=1), transaction.atomic():
        JobState.objects.count()
        time.sleep(0.7)  # work that spans two renewals
        JobState.objects.create(id="x", task="x", lease_set="[]", failure="")
    assert JobState.objects.filter(id="x").exists()


def test_a_long_write_does_not_cost_the_lease():
    """On SQLite it blocks every renewal, and a rival is first in line when it commits."""
    refused = []

    def rival():
        try:
            with hold("heavy", name="rival"):
                pass
        except Deferred as deferred:
            refused.append(deferred.outcome.reason)
        connections.close_all()

    with hold("heavy", name="vacuum", lease_ttl=1):
        with transaction.atomic():
            JobState.objects.create(id="x", task="x", lease_set="[]", failure="")
            time.sleep(2.5)  # the long write itself
            thread = threading.Thread(target=rival)
            thread.start()
        thread.join()
    assert refused == ["lease-held"]


def test_lease_names_used_once_leave_only_history(stage):
    report = stage.task("report", lambda number: number, lease="report-{number}")
    for number in range(50):
        report(number)
    assert [model.objects.count() for model in (Call, Claim, JobState, Run)] == [0, 0, 0, 50]


class ToReplica:
    def db_for_read(self, model, **_):
        return "replica"


def test_a_replica_router_is_not_followed(stage, settings):
    settings.DATABASE_ROUTERS = [ToReplica()]
    settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if "beat" not in app]
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    assert (Call.objects.all().db, Call.objects.count(), state("backup")) == (
        connection.alias,
        2,
        "waiting",
    )


def test_a_profiler_that_wraps_the_cursor_does_not_stop_renewals(monkeypatch):
    wrapped = connections["default"]
    monkeypatch.setattr(wrapped, "cursor", partial(wrapped.cursor), raising=False)
    with hold("heavy", lease_ttl=1):
        first_expiry = Call.objects.get().held_until
        wait_until(lambda: Call.objects.get().held_until > first_expiry, "a renewal")


def test_a_lost_hold_in_an_unguarded_task_fails_the_task_and_not_the_worker(stage):
    def body():
        with hold("heavy") as held:
            actions.release("heavy", held.fence, OPS)
            held.checkpoint()

    result = stage.call(stage.task("plain", body, base=Task))
    assert (result.state, type(result.info).__name__) == ("FAILURE", "LeaseLostError")


def test_holds_with_no_name_share_their_callers(stage):
    for number in range(3):
        with hold(f"order-{number}"):
            pass
    (name,) = {task.name for task in read_status().tasks if task.facts.spec.app is None}
    assert name.endswith("test_leases.test_holds_with_no_name_share_their_callers")


def test_options_can_be_set_on_a_task_instance(stage):
    class Backup(LeasedTask):
        name = "backup"

        def __init__(self):
            self.lease = "heavy"

        def run(self):
            return current_hold().leases

    assert stage.app.register_task(Backup())() == ("heavy",)


@pytest.mark.parametrize("queries_answered", [0, 1, 2])
def test_a_connection_that_dies_as_it_is_set_up_costs_no_call(stage, monkeypatch, queries_answered):
    answered, send = [], Session._send

    def die_soon(session, *arguments):
        if len(answered) >= queries_answered:
            session.connection.connection.close()
        answered.append(arguments)
        return send(session, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "_send", die_soon)
        result = stage.call(stage.task("backup"))
    assert result.info["reason"] == "store-unavailable"
    stage.work()
    assert result.state == "SUCCESS"
