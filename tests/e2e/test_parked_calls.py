"""What a parked call looks like from outside, and what it keeps."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e.steps import TASKS, drain_queue, lease_held, send_deferred


def test_state_is_deferred_with_the_outcome_until_the_call_runs(running_site):
    site = running_site
    with lease_held(site):
        call = send_deferred(site, "backup")
        outcome, status = site.info(call), site.task_status("backup")

        assert (outcome["reason"], outcome["count"]) == ("lease-held", 1)
        assert "blocker" in outcome["blocked_by"]
        assert status["state"] == "waiting"
        assert datetime.fromisoformat(outcome["deferred_since"]) == datetime.fromisoformat(
            status["deferred_since"]
        )
        assert not site.witness.events("start", id=call)

    assert site.result(call) == "backed up"


def test_parked_calls_take_no_worker_slot(running_site):
    site = running_site
    with lease_held(site):
        calls = [send_deferred(site, "add", [number, 100]) for number in range(6)]
        assert site.result(site.send("double", [21])) == 42

    assert [site.result(call) for call in calls] == [100, 101, 102, 103, 104, 105]


def _lengthen_grants():
    from maintenance.models import Call

    Call.objects.update(grant_seconds=600)


def test_a_wake_that_cannot_get_its_token_in_time_gives_up_its_grant_at_once(site):
    site.worker()
    with lease_held(site):
        limited = send_deferred(site, "limited")  # which spends the hour's token
        site.call(_lengthen_grants)
        rival = send_deferred(site, "backup")

    assert site.result(rival) == "backed up"
    assert site.streaks()["limited"]["reason"] == "rate-limited"
    assert not site.witness.events("start", id=limited)


def test_identical_calls_all_run(running_site):
    site = running_site
    with lease_held(site):
        calls = [send_deferred(site, "backup") for _ in range(3)]

    assert [site.result(call) for call in calls] == ["backed up"] * 3
    assert [len(site.witness.events("start", id=call)) for call in calls] == [1, 1, 1]


def test_routing_priority_headers_and_masked_arguments_are_kept(site):
    site.worker(concurrency=1, wait=False)
    reports_worker = site.worker(queues=["reports"], concurrency=1)
    call = ("describe_request", ["secret"], {"token": "secret too"})
    options = {
        "argsrepr": "(hidden)",
        "headers": {"tenant": "north"},
        "kwargsrepr": "{hidden}",
        "priority": 6,
        "queue": site.queue("reports"),
        "soft_time_limit": 200,
        "time_limit": 300,
    }
    direct = site.result(site.send(*call, **options))

    with lease_held(site):
        deferred = send_deferred(site, *call, **options)

    assert site.result(deferred) == direct
    assert (direct["worker"], direct["priority"]) == (reports_worker.name, 6)
    assert (direct["tenant"], direct["argsrepr"]) == ("north", "(hidden)")


def test_expired_call_is_revoked_and_the_next_one_runs(running_site):
    site = running_site
    with lease_held(site):
        expiry = datetime.now(UTC) + timedelta(seconds=4)
        expiring = send_deferred(site, "backup", expires=expiry)
        patient = send_deferred(site, "backup", expires=expiry + timedelta(hours=1))
        site.wait_until(lambda: datetime.now(UTC) > expiry, "the call to expire")

    assert site.result(patient) == "backed up"
    site.wait_for_state(expiring, "REVOKED")
    assert not site.witness.events("start", id=expiring)


def test_revoked_call_never_runs_and_the_next_one_does(running_site):
    site = running_site
    with lease_held(site):
        revoked, wanted = send_deferred(site, "backup"), send_deferred(site, "backup")
        site.revoke(revoked, reply=True, limit=1, timeout=30)

    assert site.result(wanted) == "backed up"
    site.wait_for_state(revoked, "REVOKED")
    assert not site.witness.events("start", id=revoked)


def test_revoke_ends_the_streak_and_outlives_the_worker(site):
    site.worker(queues=["elsewhere"], concurrency=1, wait=False)
    worker = site.worker(concurrency=1)
    with lease_held(site, queue=site.queue("elsewhere")):
        call = send_deferred(site, "backup")
        site.revoke(call, destination=[worker.name])
        site.wait_until(lambda: "backup" not in site.streaks(), "the streak to end")
        worker.stop()
        site.worker(concurrency=1)

    assert site.result(site.send("add", [1, 1])) == 2
    drain_queue(site)
    assert site.state(call) == "REVOKED"
    assert not site.witness.events("start", id=call)


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_release_wakes_the_waiter_without_a_sweeper(new_site, pool):
    site = new_site(TASKS, settings={"MAINTENANCE": {"SWEEP": False}})
    site.worker(pool=pool)
    with lease_held(site):
        call = send_deferred(site, "backup")

    assert site.result(call) == "backed up"
