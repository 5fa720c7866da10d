"""Sends the calls as fast as the workers take them, and sets off the faults along the way."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

from tests.chaos import brokers, faults, workload

_BATCH = 20
# A long queue would let each flush destroy calls that no worker has seen.
_MOST_QUEUED = 20
_MOST_PARKED = 3000
_PATIENCE = 120


def blow(cluster, seed, calls, fault_count, progress):
    """Return the names of the faults, once every call is sent and every fault is over."""
    random = Random(seed)
    names = faults.plan(random, fault_count, without=cluster.broker.immune_to)
    # After which call each comes, and a generator of its own, since threads draw in any order.
    due = deque(
        (calls * (number + 0.5) // fault_count, name, Random(random.random()))
        for number, name in enumerate(names)
    )
    injector, injected, to_revoke = faults.Faults(cluster), [], []
    with ThreadPoolExecutor(max_workers=32) as threads:
        for number, order in enumerate(workload.orders(random, calls)):
            if number % _BATCH == 0:
                _wait_for(cluster, lambda: _queue_is_short(cluster), "the queue to shorten")
                while to_revoke:
                    with suppress(*brokers.ERRORS):
                        cluster.sender.control.revoke(to_revoke.pop())
            if number % 1000 == 0:
                _wait_for(cluster, lambda: _few_are_parked(cluster), "parked calls to run")
                progress(number, len(injected))
            _wait_for(cluster, lambda order=order: cluster.send(order) or True, "the broker")
            if order.revoke:
                to_revoke.append(order.id)
            while due and due[0][0] <= number:
                _, name, choices = due.popleft()
                injected.append(threads.submit(getattr(injector, name), choices))
    for fault in injected:
        fault.result()
    return names


def _wait_for(cluster, condition, what):
    def despite_faults():
        with suppress(*brokers.ERRORS, *cluster.database.errors):
            if condition():
                return True
        cluster.supervise()
        return False

    cluster.site.wait_until(despite_faults, what, timeout=_PATIENCE, interval=0.03)


def _queue_is_short(cluster):
    return cluster.broker.queued(cluster.site) <= _MOST_QUEUED


def _few_are_parked(cluster):
    return cluster.query("SELECT count(*) FROM maintenance_message")[0][0] <= _MOST_PARKED
