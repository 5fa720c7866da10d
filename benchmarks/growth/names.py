"""Do lease names that are used once leave rows behind, or slow anything down?"""

import time
from statistics import median

from benchmarks import history
from benchmarks.figures import spread, table
from benchmarks.sites import new_site, require

_BATCHES = 100


def measure(options):
    size = 10 if options.quick else 1000
    with new_site("benchmarks.growth.tasks") as site:
        site.call(use_names, "warm-up", size)
        before = site.call(history.live_rows)
        batches = [site.call(use_names, batch, size) for batch in range(_BATCHES)]
        after, recorded = site.call(history.live_rows), site.call(history.counts)
    require(recorded["successes"] == (_BATCHES + 1) * size, f"Holds are missing: {recorded}")
    return {"names": _BATCHES * size, "seconds": batches, "rows": [before, after]}


def use_names(batch, count):
    """Return the mean time to take and release a lease that has never been used."""
    from maintenance import hold
    from maintenance.store import database

    with database.main.kept_open():  # as in a worker
        started = time.perf_counter()
        for number in range(count):
            with hold(f"tenant-{batch}-{number}", name="one-off"):
                pass
        return (time.perf_counter() - started) / count


def report(figures):
    times = [1000 * seconds for seconds in figures["seconds"]]
    first, last = times[: _BATCHES // 10], times[-_BATCHES // 10 :]
    before, after = figures["rows"]
    row = (
        f"{figures['names']:,}",
        spread(first, " ms", 2),
        spread(last, " ms", 2),
        f"{median(last) / median(first):.2f}x",
        f"{after - before:,}",
    )
    return table(["Names", "First tenth", "Last tenth", "Cost", "Rows left, history aside"], [row])
