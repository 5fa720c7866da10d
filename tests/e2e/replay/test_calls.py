"""One worker for all: every test leaves the leases free."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e.replay import steps
from tests.e2e.replay.differential import CASES, SETTINGS, TASKS, Comparison
from tests.e2e.replay.steps import new_id, send_traced, tick
from tests.e2e.steps import lease_held
from tests.harness import Site

#: Seconds in which even a busy machine parks a call, so that it does not expire first.
EXPIRES = 4


@pytest.fixture(scope="module")
def site():
    with Site(TASKS, settings=SETTINGS) as site:
        steps.start_monitor(site)
        site.worker(concurrency=3, args=["--task-events"])
        site.wait_for_event("monitoring")
        yield site


@pytest.fixture(scope="module")
def comparison(site):
    return Comparison(site, CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_parked_call_is_the_same_call(comparison, case):
    comparison.assert_same(case)


def test_a_bounced_call_is_the_same_call(site):
    cases = ["gzip", "properties", "eta", "expires", "protocol 1 with times", "link"]
    comparison = Comparison(site, cases, obstacle=steps.tables_away)
    for case in cases:
        comparison.assert_same(case)


def starts(site, call, count):
    site.wait_for_event("start", id=call, count=count)
    return site.witness.events("start", id=call)


def assert_revoked_once(site, call, *, expired=False):
    site.wait_for_event("task_revoked", id=call)
    site.wait_for_event("task-revoked", id=call)
    # Whatever else was on its way has arrived once a later call has been through.
    site.wait_for_event("task-succeeded", id=site.send("job", [new_id()]))
    (signal,) = site.witness.events("task_revoked", id=call)
    (event,) = site.witness.events("task-revoked", id=call)
    assert (signal["args"], signal["terminated"]) == ([7], False)
    assert signal["expired"] == event["expired"] == expired
    assert site.state(call) == "REVOKED"
    assert not site.witness.events("start", id=call)


@pytest.mark.parametrize("wake", [False, True], ids=["parked", "with a wake in flight"])
@pytest.mark.parametrize("fate", ["replaced", "expired", "forgotten", "revoked"])
def test_a_call_that_will_never_run_is_revoked_once(site, fate, wake):
    options = {"replaced": tick(), "expired": {"expires": EXPIRES}}.get(fate, {})
    with lease_held(site):
        call = send_traced(site, "job", [7], **options)
        parked = site.call(steps.parked_message, call) if wake else None
        if fate == "replaced":
            send_traced(site, "job", [7], **tick())
        elif fate == "forgotten":
            site.call(steps.forget, "job")
        elif fate == "revoked":
            site.revoke(call, reply=True, limit=1, timeout=30)
        else:
            site.wait_for_state(call, "REVOKED")
        if wake:
            site.call(steps.send_wake, *parked)
            if fate == "revoked":
                site.processes[1].wait_for_log(f"Discarding revoked task: job[{call}]")
            else:
                site.wait_for_event("traced", id=call, count=2)
        site.wait_for_event("task_revoked", id=call)
    assert_revoked_once(site, call, expired=fate == "expired")
    assert len(site.witness.events("task_prerun", id=call)) == 1


def test_a_late_wake_of_a_protocol_1_call_does_not_revoke_its_id(site):
    call, expires = new_id(), datetime.now(UTC) + timedelta(seconds=EXPIRES)
    with lease_held(site):
        site.call(send_with_protocol_1, id=call, expires=expires.isoformat())
        site.wait_for_event("traced", id=call)
        parked = site.call(steps.parked_message, call)
        site.wait_for_event("task_revoked", id=call)
    site.call(steps.send_wake, *parked)
    site.wait_for_event("traced", id=call, count=2)
    assert_revoked_once(site, call, expired=True)


def test_a_merged_call_is_revoked_once(site):
    with lease_held(site):
        kept = send_traced(site, "merging", kwargs={"x": 7})
        merged = send_traced(site, "merging", [7])
    site.wait_for_state(kept, "SUCCESS")
    assert_revoked_once(site, merged)


@pytest.mark.parametrize("parked", [False, True], ids=["free", "parked"])
@pytest.mark.parametrize("stranger", [False, True], ids=["ours", "stranger"])
def test_every_send_with_one_id_runs(site, stranger, parked):
    call = new_id()

    def send_three():
        for count in (1, 2, 3):
            if stranger:
                site.call(steps.send_as_a_stranger, "job", [], call)
            else:
                site.send("job", task_id=call)
            site.wait_for_event("traced", id=call, count=count)

    if parked:
        with lease_held(site):
            send_three()
    else:
        send_three()
    site.wait_for_event("task_success", id=call, count=3)
    assert len(starts(site, call, 3)) == 3


def test_a_reused_id_takes_the_lease_of_its_own_arguments(site):
    call, gate = new_id(), new_id()
    for tenant in (1, 2):
        site.send("per_tenant", [tenant, gate], task_id=call)
    leases = sorted(entry["leases"] for entry in starts(site, call, 2))
    site.open_gate(gate)
    assert leases == [["tenant-1"], ["tenant-2"]]


@pytest.mark.parametrize("stranger", [False, True], ids=["ours", "stranger"])
def test_a_reused_id_starts_without_the_cursor_of_an_earlier_call(site, stranger):
    call, gate = new_id(), new_id()
    for count in (1, 2):
        if stranger:
            site.call(steps.send_as_a_stranger, "resumable", [gate], call)
        else:
            site.send("resumable", [gate], task_id=call)
        site.wait_for_event("task_postrun", id=call, count=count)
    site.open_gate(gate)
    site.wait_for_event("task_success", id=call, count=2)
    cursors = [(entry["retries"], entry["cursor"]) for entry in starts(site, call, 4)]
    # Two retries of equal messages from a stranger may share a cursor, which the first deletes.
    assert cursors[:3] == [(0, None), (0, None), (1, "half")]
    assert stranger or cursors[3] == (1, "half")


@pytest.mark.parametrize("how", ["send", "uncounted retry"])
def test_a_task_that_sends_itself_again_runs_again(site, how):
    with lease_held(site):
        call = send_traced(site, "again", [how, 2])
    assert [(e["left"], e["retries"]) for e in starts(site, call, 3)] == [(2, 0), (1, 0), (0, 0)]


def test_a_spare_wake_fires_no_signal_and_asks_for_no_lease(site):
    row = new_id()
    with lease_held(site):
        call = send_traced(site, "delete_row", [row])
        parked = site.call(steps.parked_message, call)
    site.wait_for_event("traced", id=call, count=2)

    def heard():
        events = [entry["event"] for entry in site.witness.events(id=call)]
        return [event for event in events if event != "traced" and "-" not in event]

    before = heard()
    site.call(steps.send_wake, *parked)
    site.wait_for_event("traced", id=call, count=3)
    assert "lease asked" in before
    assert heard() == before
    assert site.state(call) == "SUCCESS"


def test_a_spare_wake_does_not_repeat_a_run_that_hit_its_time_limit(site):
    with lease_held(site):
        call = send_traced(site, "endless")
        parked = site.call(steps.parked_message, call)
    site.wait_for_state(call, "FAILURE")
    site.wait_until(lambda: site.task_status("endless")["state"] == "failing", "its hold to end")
    site.wait_for_state(site.send("job"), "SUCCESS")
    traced = len(site.witness.events("traced", id=call))
    site.call(steps.send_wake, *parked)
    site.wait_for_event("traced", id=call, count=traced + 1)
    assert len(starts(site, call, 1)) == 1


def test_an_absurd_retry_count_fails_with_a_clear_error(site):
    # As the body of a protocol 1 message, since AMQP's headers cannot hold this number.
    call = new_id()
    site.call(send_with_protocol_1, id=call, retries=10**20)
    assert "`retries` must be a whole number" in str(site.result(call))
    assert not site.witness.events("start", id=call)


def send_with_protocol_1(**fields):
    from celery import current_app

    body = {"task": "job", "args": [7], "kwargs": {}, **fields}
    with current_app.producer_or_acquire() as producer:
        producer.publish(body, routing_key=current_app.conf.task_default_queue)


def test_a_call_that_expires_while_the_database_is_away_does_not_run(site):
    with steps.tables_away(site):
        call = send_traced(site, "job", [7], expires=EXPIRES)
        expired_by = time.time() + EXPIRES
        site.wait_until(lambda: time.time() > expired_by, "the call to expire")
    assert_revoked_once(site, call, expired=True)
