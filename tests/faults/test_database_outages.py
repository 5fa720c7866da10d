"""The database goes away, or its answers do."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.faults import redis_broker, tripwires
from tests.faults.steps import (
    assert_ran_once,
    check_exit_code,
    finish,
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


@pytest.fixture
def make_site(make_site, proxy):
    return lambda **options: make_site(database_options={"PORT": proxy.port}, **options)


@pytest.fixture(params=["restarted", "cut off"])
def outage(request, postgresql, proxy):
    restarted = request.param == "restarted"

    @contextmanager
    def during():
        (postgresql.crash if restarted else proxy.cut_off)()
        yield
        (postgresql.start if restarted else proxy.reconnect)()

    return during


def test_call_that_arrives_in_an_outage_says_so_and_runs_after_it(make_site, outage):
    site = make_site()
    site.worker(concurrency=1)

    with outage():
        call = site.send("waiter")
        site.wait_for_state(call, "DEFERRED")
        assert site.info(call) == {"task_name": "waiter", "reason": "store-unavailable"}
        assert not starts(site, call)

    assert_ran_once(site, call)


def test_call_on_a_connection_that_was_open_before_the_outage_runs_after_it(make_site, outage):
    site = make_site()
    site.worker(concurrency=1)
    assert_ran_once(site, site.send("rival"))

    with outage():
        call = site.send("waiter")
        site.wait_for_event("arrived", id=call)
        let_pass(1)
        assert not starts(site, call)

    assert_ran_once(site, call)


def test_short_outage_during_a_run_does_not_cost_its_lease(make_site, outage):
    site = make_site(ttl=30)
    site.worker()
    holder, waiter = start_holder(site), park(site)
    since = site.streaks()["waiter"]["deferred_since"]

    with outage():
        let_pass(6)  # Renewals are at most five seconds apart.

    wait_for_renewal(site)
    assert site.streaks()["waiter"]["deferred_since"] == since
    finish(site, holder)
    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["succeeded"]


def test_short_outage_at_release_does_not_cost_the_recorded_success(make_site, outage):
    site = make_site()
    site.worker()
    holder, waiter = start_holder(site), park(site)

    with outage():
        site.open_gate(holder.id)
        site.wait_for_event("end", id=holder.id)
        let_pass(1)

    assert site.result(holder.id) == "done"
    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["succeeded"]
    assert site.task_status("holder")["state"] == "ok"


def test_crash_before_a_release_is_on_disk_does_not_cost_its_success(make_site, postgresql):
    site = make_site(settings={"TRIPWIRES": True})
    site.worker()
    holder_id = new_id()
    tripwires.lay(site, holder_id, phase="release", step="before publish", action=signal.SIGSTOP)
    holder, waiter = start_holder(site, task_id=holder_id), park(site)
    site.wait_for_event("left", id=waiter)
    [(pid,)] = postgresql.query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    psutil.Process(pid).suspend()  # or it would soon write the release out
    try:
        site.open_gate(holder_id)
        releasing = psutil.Process(site.wait_for_event("tripped")["pid"])
        site.wait_until(lambda: releasing.status() == psutil.STATUS_STOPPED, "it to be frozen")
    finally:
        psutil.Process(pid).kill()
        postgresql.crash()
    postgresql.start()
    releasing.resume()

    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder_id) == ["succeeded"]


def test_long_outage_stops_the_holder_without_word_from_the_database(make_site, outage):
    site = make_site(ttl=3)
    site.worker()
    holder, waiter = start_holder(site), park(site)

    with outage():
        assert site.wait_for_event("end", id=holder.id)["how"] == "LeaseLost"

    assert_ran_once(site, waiter, after=holder)
    site.wait_for_state(holder.id, "FAILURE")
    assert recorded(site, holder.id) == ["lost"]


def test_status_is_unknown_in_an_outage(make_site, outage):
    site = make_site()
    assert check_exit_code(site) == 0

    with outage():
        assert check_exit_code(site) == 3


def test_dropped_connections_let_no_second_run_start(make_site, postgresql):
    site = make_site(ttl=3)
    site.worker()
    holder, waiter = start_holder(site), park(site)

    for _ in range(4):
        postgresql.drop_connections(site.database.name)
        wait_for_renewal(site)

    finish(site, holder)
    assert_ran_once(site, waiter, after=holder)


def test_lost_reply_to_each_commit_of_a_handover_changes_nothing(make_site, proxy):
    site = make_site()
    site.worker(concurrency=1, queues=["other"], wait=False)
    site.worker(concurrency=1)
    other = {"queue": site.queue("other")}
    # A process gives a second try to a connection that it had before, so let each have one.
    assert_ran_once(site, site.send("rival"))
    assert_ran_once(site, site.send("rival", **other))

    proxy.lose_reply_to_commit("INSERT INTO maintenance_call")
    holder = start_holder(site)
    proxy.lose_reply_to_commit("INSERT INTO maintenance_message")
    waiter = park(site, **other)
    assert site.streaks()["waiter"]["count"] == 1
    assert site.state(waiter) == "DEFERRED"
    proxy.lose_reply_to_commit("INSERT INTO maintenance_run")
    finish(site, holder)
    proxy.lose_reply_to_commit("stage = 'running', ")

    assert_ran_once(site, waiter, after=holder)
    assert proxy.replies_lost == 4
    assert len(starts(site, holder.id)) == 1
    assert recorded(site, holder.id) == recorded(site, waiter) == ["succeeded"]


def test_lost_reply_to_a_process_s_first_commit_still_runs_the_call_once(make_site, proxy):
    site = make_site(ttl=2)
    site.worker(concurrency=1)
    proxy.lose_reply_to_commit("INSERT INTO maintenance_call")

    assert_ran_once(site, site.send("waiter"))
    assert proxy.replies_lost == 1


def test_duplicate_wake_that_bounced_does_not_repeat_a_lost_run(make_site, postgresql, redis):
    site = make_site()
    site.worker(concurrency=1, wait=False)
    away = site.worker(concurrency=1, queues=["other"])
    holder, call = start_holder(site), new_id()
    park(site, "waiter", [call], task_id=call, queue=site.queue("other"))
    away.kill()
    finish(site, holder)
    site.wait_until(lambda: redis_broker.queued(redis, site, "other") >= 2, "a second wake")

    postgresql.crash()
    site.worker(queues=["other"])
    site.wait_for_event("left", id=call, count=3)
    postgresql.start()
    os.kill(site.wait_for_event("start", id=call)["pid"], signal.SIGKILL)

    wait_for_record(site, call, "lost")
    site.open_gate(call)
    redis_broker.wait_until_empty(redis, site, "other")
    assert_ran_once(site, site.send("rival"))
    assert len(starts(site, call)) == 1
