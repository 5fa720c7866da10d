"""Processes that die, freeze, run out of time or are told to stop."""

import os
import signal

import psutil
import pytest
from billiard.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded, WorkerLostError

from tests.faults import tripwires
from tests.faults.steps import (
    POOLS,
    assert_ran_once,
    expiry,
    finish,
    lease_status,
    let_pass,
    new_id,
    park,
    recorded,
    start_holder,
    starts,
    wait_for_record,
    wait_for_renewal,
)

pytestmark = pytest.mark.servers("redis-server")


def test_killed_pool_process_frees_its_lease_without_waiting_for_expiry(make_site):
    site = make_site()
    site.worker()
    holder, waiter = start_holder(site), park(site)

    os.kill(holder.pid, signal.SIGKILL)

    assert_ran_once(site, waiter)
    assert isinstance(site.result(holder.id), WorkerLostError)
    assert recorded(site, holder.id) == ["lost"]
    assert site.task_status("holder")["state"] == "failing"


def test_killed_worker_keeps_its_lease_until_expiry_and_no_longer(make_site):
    site = make_site(ttl=3)
    site.worker(concurrency=1, wait=False)
    doomed = site.worker(concurrency=1, queues=["doomed"])
    holder, waiter = start_holder(site, queue=site.queue("doomed")), park(site)
    wait_for_renewal(site)
    expires_at = expiry(site)

    doomed.kill()

    assert_ran_once(site, waiter)
    assert starts(site, waiter)[0]["at"] >= expires_at
    assert recorded(site, holder.id) == ["lost"]
    assert site.task_status("holder")["state"] == "failing"


def test_holder_that_died_with_the_last_worker_does_not_look_healthy(make_site):
    site = make_site(ttl=2)
    worker = site.worker(concurrency=1)
    start_holder(site)

    worker.kill()

    site.wait_until(lambda: site.task_status("holder")["state"] == "failing", "the hold to expire")


def test_holder_frozen_past_expiry_is_stopped_and_leaves_its_successor_alone(make_site):
    site = make_site(ttl=2)
    site.worker(concurrency=3)
    frozen = start_holder(site)
    os.kill(frozen.pid, signal.SIGSTOP)
    successor = start_holder(site, "rival")

    os.kill(frozen.pid, signal.SIGCONT)

    assert site.wait_for_event("end", id=frozen.id)["how"] == "LeaseLost"
    site.wait_for_state(frozen.id, "FAILURE")
    assert recorded(site, frozen.id) == ["lost"]
    assert successor.fence > frozen.fence
    waiter = park(site)
    finish(site, successor)
    assert_ran_once(site, waiter, after=successor)


def test_holder_frozen_past_expiry_carries_on_if_nobody_took_over(make_site):
    site = make_site(ttl=2)
    site.worker(concurrency=1)
    holder = start_holder(site)
    os.kill(holder.pid, signal.SIGSTOP)
    site.wait_until(lambda: lease_status(site)["state"] == "expired", "the hold to expire")

    os.kill(holder.pid, signal.SIGCONT)

    site.wait_until(lambda: lease_status(site)["state"] == "held", "a late renewal")
    wait_for_renewal(site)
    finish(site, holder)
    assert recorded(site, holder.id) == ["succeeded"]


@pytest.mark.parametrize("phase", ["arrival", "release"])
def test_process_frozen_inside_a_lease_transaction_does_not_stall_the_rest(make_site, phase):
    site = make_site(settings={"TRIPWIRES": True}, maintenance={"SLOTS": {"heavy": 2}})
    site.worker()
    assert_ran_once(site, site.send("rival"))  # The very first transaction locks nothing.
    frozen = new_id()
    tripwires.lay(site, frozen, phase=phase, step="inside transaction", action=signal.SIGSTOP)
    site.send("holder", task_id=frozen)
    process = psutil.Process(site.wait_for_event("tripped")["pid"])

    assert_ran_once(site, site.send("waiter"))

    assert process.status() == psutil.STATUS_STOPPED
    process.resume()
    assert_ran_once(site, frozen)
    assert recorded(site, frozen) == ["succeeded"]


def test_hard_time_limit_frees_the_lease_once_the_process_is_gone(make_site):
    site = make_site()
    site.worker()
    holder = start_holder(site, "stubborn", time_limit=2)
    waiter = site.send("waiter")

    assert isinstance(site.result(holder.id), TimeLimitExceeded)
    assert_ran_once(site, waiter)
    assert site.witness.events("alive")[-1]["at"] < starts(site, waiter)[0]["at"]
    assert recorded(site, holder.id) == ["lost"]


def test_soft_time_limit_fails_the_run_and_frees_the_lease(make_site):
    site = make_site()
    site.worker()
    holder = start_holder(site, soft_time_limit=2)
    waiter = site.send("waiter")

    assert isinstance(site.result(holder.id), SoftTimeLimitExceeded)
    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["failed"]


def test_terminated_run_frees_its_lease(make_site):
    site = make_site()
    site.worker()
    holder, waiter = start_holder(site), park(site)

    site.revoke(holder.id, terminate=True)

    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["lost"]


def test_body_that_ignores_termination_keeps_its_lease_while_it_lives(make_site):
    site = make_site(ttl=2)
    site.worker()
    holder, waiter = start_holder(site, "stubborn"), park(site)

    site.revoke(holder.id, terminate=True)

    site.wait_for_event("ignored")
    site.wait_for_state(holder.id, "REVOKED")
    let_pass(3)
    site.open_gate(holder.id)
    assert_ran_once(site, waiter, after=holder)


def test_warm_shutdown_renews_until_the_run_ends_and_then_wakes_the_waiter(make_site):
    site = make_site(ttl=2)
    worker = site.worker()
    holder, waiter = start_holder(site), park(site)

    worker.signal(signal.SIGTERM)

    worker.wait_for_log("Warm shutdown")
    site.worker(concurrency=1)
    let_pass(2)
    finish(site, holder)
    assert worker.wait() == 0
    assert_ran_once(site, waiter, after=holder)


@pytest.mark.parametrize("pool", POOLS)
def test_warm_shutdown_parks_a_run_at_its_checkpoint_for_the_next_worker(make_site, pool):
    site = make_site()
    worker = site.worker(pool=pool)
    holder = start_holder(site, "stepwise")
    site.wait_for_event("unit", number=2)

    assert worker.stop() == 0

    # Some pools go on consuming for a moment, and so may take the call back for one more unit.
    assert set(recorded(site, holder.id)) == {"yielded"}
    successor = site.worker(concurrency=1)
    site.wait_for_event("unit", worker=successor.name)
    finish(site, holder)
    units = [entry["number"] for entry in site.witness.events("unit")]
    assert units == list(range(len(units)))


def test_cold_shutdown_frees_the_lease_and_keeps_parked_calls(make_site):
    site = make_site()
    worker = site.worker()
    holder, waiter = start_holder(site), park(site)

    worker.signal(signal.SIGQUIT)

    worker.wait()
    site.worker(concurrency=1)
    assert_ran_once(site, waiter, after=holder)
    wait_for_record(site, holder.id, "lost")


def test_pool_processes_that_retire_after_each_task_lose_nothing(make_site, postgresql):
    site = make_site()
    site.worker(concurrency=3, args=["--max-tasks-per-child=1"])
    holder = start_holder(site)
    waiters = [park(site) for _ in range(4)]

    finish(site, holder)

    for waiter in waiters:
        assert_ran_once(site, waiter, after=holder)
        assert recorded(site, waiter) == ["succeeded"]
    assert len({starts(site, waiter)[0]["pid"] for waiter in waiters}) == len(waiters)
    site.wait_until(
        lambda: len(postgresql.connections_to(site.database.name)) == 1,
        "only the sweeper's connection to be left",
    )
