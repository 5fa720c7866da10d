"""Each of Celery's pools: long runs, lost leases, connections and leaks."""

import pytest

from tests.faults.steps import (
    POOLS,
    assert_ran_once,
    finish,
    let_pass,
    park,
    recorded,
    start_holder,
)

pytestmark = pytest.mark.servers("redis-server")

TTL = 2


@pytest.mark.parametrize(
    ("pool", "task"), [*((pool, "holder") for pool in POOLS), ("gevent", "busy")]
)
def test_run_of_five_times_the_ttl_keeps_its_lease(make_site, pool, task):
    site = make_site(ttl=TTL)
    # The waiter has a worker of its own, which would notice an expiry whatever the body blocks.
    site.worker(queues=["other"], concurrency=1, wait=False)
    site.worker(pool=pool)
    holder, waiter = start_holder(site, task), park(site, queue=site.queue("other"))

    let_pass(5 * TTL)

    finish(site, holder)
    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["succeeded"]


def release_by_force(fence):
    from maintenance.operations import actions

    actions.release("heavy", fence, actions.operator("a test"))


@pytest.mark.parametrize("pool", POOLS)
def test_lost_lease_stops_the_body_and_not_the_worker(make_site, pool):
    site = make_site(ttl=TTL)
    site.worker(pool=pool, concurrency=1)
    # A thread cannot be interrupted, so there it takes a checkpoint.
    holder = start_holder(site, "stepwise" if pool == "threads" else "holder")

    site.call(release_by_force, holder.fence)

    assert site.wait_for_event("end", id=holder.id)["how"] == "LeaseLost"
    site.wait_for_state(holder.id, "FAILURE")
    assert_ran_once(site, site.send("waiter"))


@pytest.mark.parametrize(
    ("pool", "runs", "while_running", "at_rest"),
    [
        ("prefork", 3, 1 + 2 * 3, 1 + 3),
        ("threads", 3, 2, 1),
        ("solo", 1, 2, 1),
        ("gevent", 3, 2, 1),
    ],
)
def test_connections_that_a_worker_needs(make_site, postgresql, pool, runs, while_running, at_rest):
    """One to decide in each process, and one more to renew in each that holds a lease."""
    site = make_site(ttl=TTL)
    site.worker(pool=pool, concurrency=runs)

    def wait_for_connections(count):
        # The same ones at two looks, since a periodic step borrows one more for a moment.
        def steady():
            before = set(postgresql.connections_to(site.database.name))
            let_pass(TTL / 2)
            return len(before & set(postgresql.connections_to(site.database.name))) == count

        site.wait_until(steady, f"{count} connections")

    holders = [start_holder(site, lease=f"lease-{number}") for number in range(runs)]
    let_pass(TTL)
    wait_for_connections(while_running)
    for holder in holders:
        finish(site, holder)
    wait_for_connections(at_rest)
