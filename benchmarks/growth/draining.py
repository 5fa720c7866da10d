"""Is draining a queue of parked calls linear in its length?"""

from statistics import median

from benchmarks import by_hand, drains, history
from benchmarks.backlog import prefill
from benchmarks.figures import caption, interleaved, progress, spread, table
from benchmarks.seeding import SHARED_LEASE
from benchmarks.sites import new_site, require, start_worker, wait_for_entries


def measure(options):
    counts = [30, 300] if options.quick else [1000, 10_000]
    rates = {count: [] for count in counts}
    for count in interleaved(counts, options.rounds or 1):
        rates[count].append(_drain(count))
        progress(f"{count} calls: {rates[count][-1]:.0f} a second")
    return [{"calls": count, "per_second": own} for count, own in rates.items()]


def _drain(count):
    with new_site("benchmarks.growth.tasks") as site:
        site.call(by_hand.take, SHARED_LEASE)
        start_worker(site)
        prefill(site, "drained", range(count))
        site.wait_until(
            lambda: site.call(history.counts)["calls"] > count,  # the holder is a call too
            "every call to be parked",
            timeout=60 + count / 20,
            interval=0.5,
        )
        require(not site.witness.events(), "A call ran while its lease was held.")
        site.call(by_hand.give_back, SHARED_LEASE)
        wait_for_entries(site, count)
        return drains.per_second(drains.runs_of(site, count))


def report(figures):
    first = median(figures[0]["per_second"])
    rows = [
        (
            f"{own['calls']:,}",
            spread([own["calls"] / rate for rate in own["per_second"]], " s", 1),
            spread([1000 / rate for rate in own["per_second"]], " ms", 2),
            spread([first / rate for rate in own["per_second"]], "x", 2),
        )
        for own in figures
    ]
    headers = ["Parked calls", "Drained in", "Per call", "Cost per call"]
    return f"{caption(figures[0]['per_second'])}\n\n{table(headers, rows)}"
