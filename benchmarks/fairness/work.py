"""The body that every system runs, and the witness's record of it."""

import time

from benchmarks.sites import require
from tests.harness.inside import record, wait_for_gate

IO_SLOTS = 3


def work(tenant, seconds=0, gate=None):
    began = time.time()
    if gate:
        record("holding")
        wait_for_gate(gate)
    elif seconds:
        time.sleep(seconds)
    record("ran", tenant=tenant, began=began)


def calls(tenant, count, seconds=0):
    return [{"tenant": tenant, "seconds": seconds}] * count


def runs_of(site, *tenants):
    return [run for run in site.witness.events("ran") if run["tenant"] in tenants]


def span(runs):
    return max(run["at"] for run in runs) - min(run["began"] for run in runs)


def held(runs):
    return sum(run["at"] - run["began"] for run in runs)


def require_at_most(slots, runs):
    running = 0
    for _, change in sorted([(r["began"], 1) for r in runs] + [(r["at"], -1) for r in runs]):
        running += change
        require(running <= slots, f"More than {slots} ran at once.")
