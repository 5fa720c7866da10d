"""Work that the peers can do too: tenants that share slots or one lock."""

import time
from statistics import median

from benchmarks.fairness.systems import WARM_UP
from benchmarks.fairness.work import IO_SLOTS, calls, held, require_at_most, runs_of, span
from benchmarks.sites import require, wait_for_entries

TENANTS = [f"busy-{number}" for number in range(6)]
_NEWCOMERS = [f"new-{number}" for number in range(11)]


def _backlog(each, seconds):
    return [call for tenant in TENANTS for call in calls(tenant, each, seconds)]


def _busy_slots(site):
    runs = runs_of(site, *TENANTS, *_NEWCOMERS)
    require_at_most(IO_SLOTS, runs)
    for tenant in TENANTS:
        require_at_most(1, runs_of(site, tenant))
    return held(runs) / span(runs)


def newcomers(system, options):
    each = 15 if options.quick else 50
    backlog, sent = _backlog(each, 0.05), {}
    with system.running("io") as site:
        system.send(site, "io", backlog)
        for number, tenant in enumerate(_NEWCOMERS):
            wait_for_entries(site, WARM_UP + len(backlog) * (4 + number) // 20)
            sent[tenant] = system.send(site, "io", calls(tenant, 1, 0.05))
        wait_for_entries(site, WARM_UP + len(backlog) + len(sent))
        waits = [run["began"] - sent[run["tenant"]] for run in runs_of(site, *sent)]
        return {
            (f"A new tenant's wait, behind 6 with {each} calls of 50 ms", " s"): median(waits),
            (f"Slots busy in that run, of {IO_SLOTS}", ""): _busy_slots(site),
        }


def long_calls(system, options):
    backlog = _backlog(1 if options.quick else 3, 1)
    with system.running("io") as site:
        system.send(site, "io", backlog)
        wait_for_entries(site, WARM_UP + len(backlog))
        return {("Slots busy with calls of 1 s", "%"): 100 * _busy_slots(site) / IO_SLOTS}


def shares(system, options):
    seconds = 3 if options.quick else 8
    backlog = calls("long", 2 * seconds, 0.8) + calls("short", 20 * seconds, 0.08)
    with system.running("shared") as site:
        _release_after(system, site, "shared", backlog)
        time.sleep(seconds)
        runs = runs_of(site, "long", "short")
    require_at_most(1, runs)
    # Whole turns only: from the start of the first long call to the start of the last.
    starts = [run["began"] for run in runs if run["tenant"] == "long"]
    require(len(starts) > 1, "The tenant with long calls had no second turn.")
    turns = [run for run in runs if starts[0] <= run["began"] < starts[-1]]
    share = held(run for run in turns if run["tenant"] == "long") / held(turns)
    return {("Lease time of a tenant with 0.8 s calls, beside one with 0.08 s", "%"): 100 * share}


def drain(system, options):
    count = 60 if options.quick else 600
    with system.running("serial") as site:
        _release_after(system, site, "serial", calls("one", count))
        wait_for_entries(site, WARM_UP + 2 + count)
        runs = runs_of(site, "one")
    require_at_most(1, runs)
    return {(f"Draining {count} empty calls on one lease", "/s"): (count - 1) / span(runs)}


def _release_after(system, site, task, backlog):
    system.hold(site, task)
    system.send(site, task, backlog)
    system.wait_until_stored(site, len(backlog) + 1)
    site.open_gate("held")
