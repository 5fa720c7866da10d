"""Rates across workers, and what an acquire costs beside many shared holders."""

import time
from bisect import bisect_left
from contextlib import ExitStack
from statistics import median

from benchmarks import by_hand
from benchmarks.fairness.systems import RATE, ours
from benchmarks.fairness.work import calls, runs_of
from benchmarks.figures import interleaved
from benchmarks.seeding import SHARED_LEASE, analyze
from benchmarks.sites import new_site, start_worker, wait_for_entries


def rate(options):
    count = RATE * (3 if options.quick else 20)
    with ours.running("own") as site:
        start_worker(site)
        site.manage("maintenance", "pause", "--all", "--for", "2h")
        ours.send(site, "rated", calls("north", count // 2) + calls("south", count // 2))
        ours.wait_until_stored(site, count)
        before = len(site.witness.events())
        site.manage("maintenance", "resume", "--all")
        wait_for_entries(site, before + count)
        runs, taken = runs_of(site, "north", "south"), site.call(lease_starts)
    runs.sort(key=lambda run: run["began"])
    # Each start is one period after the one whose allowance it takes over, at best.
    periods = [later - earlier for earlier, later in zip(taken, taken[RATE:], strict=False)]
    north = sum(run["tenant"] == "north" for run in runs[: count // 2])
    title = f"{RATE}/s with two workers"
    return {
        (f"{title}: most leases taken in any second", ""): _most_in_a_second(taken),
        (f"{title}: most bodies begun in any second", ""): _most_in_a_second(
            [run["began"] for run in runs]
        ),
        (f"{title}: allowance used", "%"): 100 * len(periods) / sum(periods),
        (f"{title}: the first tenant's part of the first half", "%"): 200 * north / count,
    }


def lease_starts():
    from maintenance.models import Run

    return sorted(Run.objects.filter(lease="api").values_list("started_at", flat=True))


def _most_in_a_second(times):
    return max(bisect_left(times, moment + 1) - n for n, moment in enumerate(times))


def beside_shared_holders(options):
    holders = 50 if options.quick else 1000
    times = {1: [], holders: []}
    with ExitStack() as stack:
        sites = {n: stack.enter_context(new_site("benchmarks.fairness.crowd_tasks")) for n in times}
        for count, site in sites.items():
            site.call(share, count)
            site.call(analyze)
        for count in interleaved([*sites], 2 if options.quick else 6):
            times[count] += sites[count].call(time_shared_calls, 30)
    title = f"A shared call beside {holders:,} shared holders, against one"
    return {(title, "x"): median(times[holders]) / median(times[1])}


def share(count):
    """Leaves holds that last a day, with no thread to renew them."""
    from maintenance.rules.arrivals import Arrival
    from maintenance.rules.leases import Leases
    from maintenance.rules.options import Options
    from maintenance.rules.spec import Spec
    from maintenance.runtime.inline import inline_call, this_process
    from maintenance.store import holds

    spec, leases = Spec("holder", Options(lease_ttl=86400)), Leases(*[(SHARED_LEASE,)] * 2)
    with by_hand.connection_kept():
        for _ in range(count):
            holds.arrive(Arrival(call=inline_call(spec, leases), process=this_process()), None)


def time_shared_calls(count):
    def one():
        request = by_hand.receive("sharing", 0)
        started = time.perf_counter()
        by_hand.execute(request)
        return time.perf_counter() - started

    with by_hand.connection_kept():
        return [one() for _ in range(count)]
