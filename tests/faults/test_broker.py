"""The broker goes away, forgets, repeats itself, or has nobody listening."""

import pytest

from tests.faults import redis_broker
from tests.faults.steps import (
    assert_ran_once,
    finish,
    park,
    recorded,
    start_holder,
    starts,
    wait_for_record,
)

pytestmark = pytest.mark.servers("redis-server")


def park_on_an_abandoned_queue(site):
    """Return a holder, and a waiter on the queue "other", whose worker has since been killed."""
    site.worker(concurrency=1, wait=False)
    away = site.worker(concurrency=1, queues=["other"])
    holder, waiter = start_holder(site), park(site, queue=site.queue("other"))
    away.kill()
    return holder, waiter


def test_release_while_the_broker_is_down_is_recorded_and_the_wake_follows(make_site, redis):
    site = make_site()
    worker = site.worker()
    holder, waiter = start_holder(site), park(site)

    redis.crash()
    site.open_gate(holder.id)
    wait_for_record(site, holder.id, "succeeded")
    worker.wait_for_log("Could not reach Celery for 'waiter'")
    redis.start()

    assert_ran_once(site, waiter, after=holder)


def test_flush_while_calls_are_parked_loses_none(make_site, redis):
    site = make_site()
    site.worker()
    holder = start_holder(site)
    waiters = [park(site, task) for task in ("waiter", "late", "waiter")]

    redis_broker.flush(redis, site)

    finish(site, holder)
    for waiter in waiters:
        assert_ran_once(site, waiter, after=holder)


def test_flush_while_a_call_is_granted_only_delays_it(make_site, redis):
    site = make_site()
    holder, waiter = park_on_an_abandoned_queue(site)
    finish(site, holder)
    redis_broker.next_message(redis, site, "other")

    redis_broker.flush(redis, site)

    site.worker(concurrency=1, queues=["other"])
    assert_ran_once(site, waiter, after=holder)


def test_redelivery_during_a_run_starts_no_second_one(make_site, redis):
    site = make_site()
    site.worker()
    holder = start_holder(site, "late")

    redis_broker.redeliver(redis, site)

    site.wait_for_event("left", id=holder.id, state="IGNORED")
    finish(site, holder)
    redis_broker.wait_until_empty(redis, site)
    assert len(starts(site, holder.id)) == 1
    assert recorded(site, holder.id) == ["succeeded"]


@pytest.mark.parametrize("expired", [False, True], ids=["before expiry", "after expiry"])
def test_redelivery_after_a_worker_died_resumes_from_the_cursor(make_site, redis, expired):
    site = make_site(ttl=2 if expired else 5)
    doomed = site.worker(concurrency=1)
    holder = start_holder(site, "stepwise")
    site.wait_for_event("unit", number=3)
    successor = site.worker(concurrency=1)

    doomed.kill()
    if expired:
        site.wait_until(lambda: site.task_status("stepwise")["state"] == "failing", "expiry")
    redis_broker.redeliver(redis, site)

    resumed = site.wait_for_event("unit", worker=successor.name)["number"]
    reached = site.witness.events("unit", worker=doomed.name)[-1]["number"]
    assert resumed in (reached, reached + 1)
    finish(site, holder)
    assert recorded(site, holder.id) == ["lost", "succeeded"]


def test_queue_with_no_worker_keeps_no_lease_idle_and_loses_no_call(make_site):
    site = make_site()
    holder, stranded = park_on_an_abandoned_queue(site)
    finish(site, holder)

    assert_ran_once(site, site.send("rival"))
    assert site.task_status("waiter")["reason"] == "no-worker"

    site.worker(concurrency=1, queues=["other"])
    assert_ran_once(site, stranded)


def test_queue_slower_than_the_grant_gets_its_turn_on_a_busy_lease(make_site):
    site = make_site()
    site.worker(wait=False)
    # A wake passes the broker's backlog, but not what a threads pool has prefetched.
    site.worker(pool="threads", concurrency=1, queues=["slow"], args=["--prefetch-multiplier=10"])
    holder, waiter = start_holder(site), park(site, queue=site.queue("slow"))
    park(site, "hog")
    park(site, "hog")
    for _ in range(8):
        site.send("filler", [1], queue=site.queue("slow"))

    finish(site, holder)

    assert_ran_once(site, waiter, after=holder)
    # The first grant did lapse, and the lease was in use meanwhile.
    assert site.witness.events("start", task="hog")[0]["at"] < starts(site, waiter)[0]["at"]


def send_through_the_other_app(task):
    from tests.faults.other_app import app

    return app.send_task(task).id


def test_call_returns_through_the_app_that_parked_it(make_site, redis):
    site = make_site(settings={"OTHER_BROKER_URL": redis.url.replace("/0", "/2")})
    other = ["-m", "celery", "--app=tests.faults.other_app", "worker", "--pool=solo", "-n", "o@o"]
    site.spawn("other", other)
    site.worker()
    holder = start_holder(site)
    waiter = site.call(send_through_the_other_app, "waiter")
    site.wait_for_event("left", id=waiter, state="IGNORED")
    rival = park(site, "rival")

    finish(site, holder)

    assert_ran_once(site, waiter, after=holder)
    assert_ran_once(site, rival, after=holder)
    assert {entry["worker"] for entry in site.witness.events("arrived", id=waiter)} == {"o@o"}
    assert "o@o" not in {entry["worker"] for entry in site.witness.events("arrived", id=rival)}


def test_revoked_call_stays_revoked_when_its_wake_reaches_a_new_worker(make_site, redis):
    site = make_site()
    holder, waiter = park_on_an_abandoned_queue(site)
    finish(site, holder)
    redis_broker.next_message(redis, site, "other")

    site.revoke(waiter)
    site.wait_until(lambda: not site.streaks(), "the streak to end")
    site.worker(concurrency=1, queues=["other"])

    site.wait_for_event("spare", id=waiter)
    assert not starts(site, waiter)
    site.wait_for_state(waiter, "REVOKED")


def test_revoke_just_before_a_restart_is_not_forgotten(make_site):
    site = make_site()
    site.worker(concurrency=1, queues=["other"], wait=False)
    worker = site.worker(concurrency=1)
    holder, waiter = start_holder(site, queue=site.queue("other")), park(site)

    site.revoke(waiter, destination=[worker.name], reply=True, limit=1, timeout=30)
    worker.stop()

    site.worker(concurrency=1)
    finish(site, holder)
    assert_ran_once(site, site.send("rival"))
    site.wait_for_state(waiter, "REVOKED")
    assert not starts(site, waiter)


def test_redelivered_message_does_not_revive_a_revoked_call(make_site, redis):
    site = make_site()
    call = site.send("late", queue=site.queue("other"))
    message = redis_broker.next_message(redis, site, "other")
    site.worker(concurrency=1)
    holder = start_holder(site)
    first = site.worker(concurrency=1, queues=["other"])
    site.wait_for_event("left", id=call, state="IGNORED")
    site.revoke(call)
    site.wait_until(lambda: not site.streaks(), "the streak to end")
    site.wait_for_state(call, "REVOKED")
    first.kill()
    finish(site, holder)

    redis_broker.put(redis, site, message, "other")
    site.worker(concurrency=1, queues=["other"])

    site.wait_for_event("left", id=call, count=2)
    assert not starts(site, call)
    assert site.state(call) == "REVOKED"
