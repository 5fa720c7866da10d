"""Seeing how far a long run has come, and stopping it."""

import json
from decimal import Decimal

import pytest
from celery import signals
from celery.exceptions import Reject
from django.db import transaction

from maintenance import current_hold, hold
from maintenance.exceptions import CancelledError, Defer
from maintenance.metrics import _Gauges
from maintenance.models import Action, Call, Cursor, Run
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.store import calls
from maintenance.store.session import Session
from maintenance.testing import busy
from tests.contract.stage import LONG_TTL, state, streak

from .admin_pages import rows, url, words
from .command_tools import maintenance
from .test_admin_actions import schedule

OPS = actions.operator("ops")


@pytest.fixture
def revoked():
    ids = []

    def note(request, **_):
        ids.append(request.id)

    signals.task_revoked.connect(note)
    yield ids
    signals.task_revoked.disconnect(note)


def cancel_self():
    return maintenance("cancel", current_hold()._call.public_id)


def results():
    return list(Run.objects.order_by("id").values_list("result", flat=True))


def test_progress_shows_on_every_surface(stage, admin_client):
    held = stage.start(stage.task("sync"))
    held.hold.checkpoint(1, done=100, total=1000)
    stage.pass_time(3000)
    held.hold.checkpoint(2, done=Decimal(400), total=1000)

    pages = [url("task_detail", name="sync"), url("lease_detail", name="heavy")]
    shown = [maintenance("why", "sync").out, maintenance("status").out]
    for text in (*shown, *(words(admin_client.get(page)) for page in pages)):
        assert "40% (400 of 1,000), " in text
        assert "/min, expected to end in" in text
    (lease,) = json.loads(maintenance("status", "--format=json").out)["leases"]
    assert lease["holders"][0]["progress"]["percent"] == 40
    status = read_status()
    gauges = {
        g.name.removeprefix("maintenance_task_"): g.samples for g in _Gauges(status).collect()
    }
    assert [(s.labels, s.value) for s in gauges["progress_ratio"]] == [({"task": "sync"}, 0.4)]
    assert gauges["progress_per_second"][0].value == pytest.approx(0.1, rel=0.02)
    left = gauges["expected_end_timestamp_seconds"][0].value - status.now
    assert left == pytest.approx(6000, rel=0.02)


def test_progress_and_rate_carry_across_a_yield(stage):
    seen = []

    def body():
        if current_hold().cursor is None:
            actions.pause(Scope.ALL, "", 1000, OPS)
            current_hold().checkpoint(1, done=10, total=100)
        current_hold().checkpoint(2, done=20, total=100)
        seen.append(read_status().task("sync").facts.holds[0].progress)
        current_hold().checkpoint(3, done=5)
        seen.append(read_status().task("sync").facts.holds[0].progress)

    stage.call(stage.task("sync", body))
    assert "is parked: 10% (10 of 100)" in maintenance("why", "sync").out
    stage.pass_time(1001)
    stage.work()
    assert seen[0].rate == pytest.approx(0.01, rel=0.05)
    assert (seen[1].first_done, seen[1].rate, seen[1].percent) == (5, None, None)


def test_progress_costs_no_statement(stage, monkeypatch):
    held, sent, send = stage.start(stage.task("sync")), [], Session._send

    def counting(session, cursor, queued):
        # The heartbeat's renewals are not the checkpoint's.
        sent.extend(s for s in queued if "checkpoint_at" in s.sql or "held_until" not in s.sql)
        return send(session, cursor, queued)

    monkeypatch.setattr(Session, "_send", counting)
    held.hold.checkpoint(0)
    start = len(sent)
    held.hold.checkpoint(1)
    plain = len(sent) - start
    held.hold.checkpoint(2, done=1, total=2)
    assert len(sent) - start == 2 * plain


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"total": 5}, "`total` without `done`"),
        ({"done": "secret"}, "`done` must be a number, not str"),
        ({"done": True}, "must be a number"),
        ({"done": -1}, "`done` must be from 0"),
        ({"done": float("nan")}, "`done` must be from 0"),
        ({"done": 1, "total": float("inf")}, "`total` must be from 0"),
        ({"done": 10**400}, "`done` must be from 0"),
        ({"done": 6, "total": 5}, "more than total=5"),
    ],
)
def test_nonsensical_progress_is_refused(stage, given, error):
    with hold("heavy") as held, pytest.raises((TypeError, ValueError), match=error):
        held.checkpoint(1, **given)


def test_nothing_to_do_is_all_done(stage):
    with hold("heavy", name="job") as held:
        held.checkpoint(done=0, total=0)
        assert "100% (0 of 0)" in maintenance("why", "job").out


def test_a_holder_without_checkpoints_is_stalled_until_its_next(stage):
    held = stage.start(stage.task("sync", stall_after=600))
    stage.pass_time(500)
    assert state("sync") == "running"
    stage.pass_time(200)
    assert (state("sync"), maintenance("check").code) == ("stalled", 2)
    why = maintenance("why", "sync").out
    assert ("stalled: no checkpoint for" in why, held.result.id in why) == (True, True)
    held.hold.checkpoint()
    assert state("sync") == "running"


def test_a_block_within_a_run_is_not_stalled_while_it_checkpoints(stage):
    with (
        hold("heavy", name="outer", lease_ttl=LONG_TTL),
        hold("io", name="inner", stall_after=600, lease_ttl=LONG_TTL) as inner,
    ):
        stage.pass_time(700)
        assert state("inner") == "stalled"
        inner.checkpoint(1)
        assert state("inner") == "running"


def test_a_cancelled_run_stops_at_its_checkpoint(stage, revoked):
    reached = []

    def body():
        current_hold().checkpoint(1)
        reached.append(cancel_self().out)
        reached.append(maintenance("why", "sync").out)
        try:
            with hold("io", name="inner") as inner:
                inner.checkpoint(2)
        except Exception:
            reached.append("swallowed")
        reached.append("too far")

    call = stage.call(stage.task("sync", body))
    assert (len(reached), call.state, revoked) == (2, "REVOKED", [call.id])
    assert "to stop at its next checkpoint" in reached[0]
    assert "cancelled: it stops" in reached[1]
    assert (state("sync"), results(), Cursor.objects.count()) == ("new", ["revoked"] * 2, 0)
    assert Action.objects.get().detail == f"running call {call.id}"


def test_a_cancelled_run_that_had_waited_ends_its_streak(stage, revoked):
    first = stage.start(stage.task("backup"))
    call = stage.call(stage.task("sync", lambda: (cancel_self(), current_hold().checkpoint())))
    first.end()
    stage.work()
    stage.pass_time(60)
    assert (call.state, revoked, streak("sync")) == ("REVOKED", [call.id], None)


def test_a_cancelled_run_is_not_parked_again(stage, revoked):
    def body():
        cancel_self()
        raise Defer("later", 1)

    call = stage.call(stage.task("sync", body))
    stage.pass_time(60)
    stage.work()
    assert (call.state, revoked, stage.runs) == ("REVOKED", [call.id], ["sync"])


def test_checkpoints_that_are_all_inside_atomic_still_stop_the_run(stage):
    committed = []

    def body():
        cancel_self()
        for unit in range(5):
            with transaction.atomic():
                current_hold().checkpoint(unit)
            committed.append(unit)

    assert (stage.call(stage.task("sync", body)).state, committed) == ("REVOKED", [0])


def test_a_run_that_ends_before_a_checkpoint_keeps_its_result(stage, revoked):
    call = stage.call(stage.task("sync", lambda: cancel_self().out))
    assert "may run to its end" in call.result
    assert (call.state, revoked) == ("SUCCESS", [])


@pytest.mark.parametrize("how", ["block", "direct"])
def test_an_inline_run_can_be_cancelled_once_it_has_made_a_checkpoint(stage, how):
    def body():
        assert "has made no checkpoint" in cancel_self().error
        current_hold().checkpoint(1)
        assert cancel_self().code == 0
        current_hold().checkpoint(2)

    with pytest.raises(CancelledError):
        (stage.task("sync", body) if how == "direct" else hold("heavy", name="sync")(body))()
    assert (results(), state("sync")) == (["revoked"], "new")


def test_one_parked_call_of_a_job_is_listed_and_cancelled(stage, admin_client, revoked):
    actions.pause(Scope.ALL, "", 600, OPS)
    sync = stage.task("sync", lambda tenant, password: None, key="tenant-{tenant}")
    first, second, other = (stage.call(sync, tenant, "hunter2") for tenant in (1, 1, 17))
    page = admin_client.get(url("task_parked", name="sync", job="tenant-1"))
    listed = maintenance("parked", "sync", "--job", "tenant-1").out
    for lines in (listed.splitlines()[1:], rows(page, "parked")):
        assert {line.split()[0] for line in lines} == {first.id, second.id}
    assert "hunter2" not in page.text + listed
    assert "2 more calls" in maintenance("parked", "sync", "--limit=1").out

    assert "Dropped the parked call" in maintenance("cancel", first.id).out
    assert "No running or parked call" in maintenance("cancel", first.id).error
    stage.pass_time(601)
    stage.work()
    assert [call.state for call in (first, second, other)] == ["REVOKED", "SUCCESS", "SUCCESS"]
    assert revoked == [first.id]


def test_the_page_of_parked_calls_is_paged(stage, admin_client, monkeypatch):
    monkeypatch.setattr("maintenance.admin.TaskAdmin.list_per_page", 2)
    actions.pause(Scope.ALL, "", 600, OPS)
    sync = stage.task("sync")
    ids = {stage.call(sync).id for _ in range(3)}
    pages = [rows(admin_client.get(url("task_parked", name="sync", p=p)), "parked") for p in (1, 2)]
    assert [len(page) for page in pages] == [2, 1]
    assert {row.split()[0] for page in pages for row in page} == ids


def test_a_stall_is_announced(stage, alerts):
    stage.start(stage.task("sync", stall_after=600))
    stage.pass_time(700)
    maintenance("sweep")
    assert [alert.state for alert in alerts] == ["stalled"]


def test_a_cancelled_run_is_not_repeated_when_its_hold_is_lost(stage, revoked):
    held = stage.expect(stage.task("sync"))
    message = stage.messages()
    stage.run_held(held, message)
    stage.execute(message)  # The broker delivers it again.
    maintenance("cancel", held.result.id)
    actions.release("heavy", held.hold.fence, OPS)
    stage.work()
    held.end()
    assert (held.result.state, revoked, stage.runs) == ("REVOKED", [held.result.id], ["sync"])


def test_a_dead_holder_cannot_be_cancelled(stage):
    with busy("heavy"):  # It has no heartbeat.
        stage.pass_time(86401, sweep=False)
        assert "Release the hold instead" in maintenance("cancel", Call.objects.get().id).error


def test_clearing_is_not_offered_for_failures_that_are_not_there(stage, admin_client):
    stage.start(stage.task("sync", stall_after=600))
    stage.pass_time(700)
    page = admin_client.get(url("task_clear", name="sync"))
    assert ("No job has a failure" in page.text, 'name="ticket"' in page.text) == (True, False)


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("arrives", ["after the run", "during the run", "before the cancel"])
@pytest.mark.parametrize("by", ["admin", "command"])
def test_the_retry_of_a_cancelled_run_does_not_run(stage, settings, revoked, by, slots, arrives):
    settings.MAINTENANCE = {"SLOTS": {"heavy": 1 if arrives == "before the cancel" else slots}}

    def body():
        if sync.request.retries:
            return
        retry = sync.retry(countdown=0, throw=False)
        if arrives == "before the cancel":
            stage.work()
        if by == "command":  # which also finds a parked retry, by its task id
            cancel_self()
        else:
            actions.cancel(current_hold()._call, OPS)
        if arrives == "during the run":
            stage.work()
        raise retry

    sync = stage.task("sync", body)
    call = stage.call(sync)
    stage.pass_time(10)
    stage.work()
    assert (stage.runs, call.state, results()) == (["sync"], "REVOKED", ["revoked"])
    assert (state("sync"), streak("sync"), calls.find(call.id)) == ("new", None, [])
    assert revoked == [call.id]


def test_a_cancelled_retry_that_is_delivered_again_and_lost_ends_as_revoked(stage):
    seen = []

    def body():
        if not sync.request.retries:
            raise sync.retry(countdown=0)
        running = current_hold()._call
        actions.cancel(running, OPS)
        message.delivery_info["redelivered"] = True
        stage.execute([message])
        stage.pass_time(2 * running.options.lease_ttl)
        seen.append(call.state)

    sync = stage.task("sync", body, acks_late=True)
    call = stage.call(sync)
    (message,) = stage.messages()
    stage.work()
    assert seen == ["REVOKED"]


def test_a_cancelled_run_is_not_requeued(stage, revoked):
    def body():
        cancel_self()
        raise Reject(requeue=True)

    call = stage.call(stage.task("sync", body, acks_late=True))
    assert (call.state, revoked, results()) == ("REVOKED", [call.id], ["revoked"])


def test_a_job_is_found_by_a_tick_that_is_set_aside(stage):
    stage.start(stage.task("backup"))
    dump, nightly = stage.task("dump"), schedule()
    tick = stage.tick(dump, headers={"periodic_task_name": "nightly"})
    nightly.enabled = False
    nightly.save()
    stage.pass_time(1)
    assert Call.objects.get(task="dump").stage == "suspended"
    assert tick.id in maintenance("parked", "dump", "--job", "nightly").out
