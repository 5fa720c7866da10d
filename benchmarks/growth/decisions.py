"""What acquiring, deferring and releasing cost with a long queue and history, and without."""

from contextlib import ExitStack
from statistics import median

from benchmarks import by_hand, history
from benchmarks.contenders import OTHER_CHECKOUT
from benchmarks.figures import caption, column, interleaved, ratios, spread, table
from benchmarks.growth.stopwatch import time_cycles
from benchmarks.seeding import SHARED_LEASE, analyze, seed_history
from benchmarks.sites import new_site, require

_CYCLES = 30
_PARK_BATCH = 500


def measure(options):
    large = (300, 20_000) if options.quick else (10_000, 1_000_000)
    sizes = {"small": (10, 10), "large": large}
    checkouts = dict.fromkeys(sizes)
    if options.against:
        # Release 0.1 allows 10,000 waiting calls of a task, and a cycle parks one more.
        sizes["large"] = (min(large[0], 9_990), large[1])
        checkouts |= {f"other {size}": options.against for size in sizes}
        sizes |= {f"other {size}": counts for size, counts in sizes.items()}
    rounds = {size: [] for size in sizes}
    with ExitStack() as stack:
        sites = {
            size: stack.enter_context(new_site("benchmarks.growth.tasks", checkout=checkout))
            for size, checkout in checkouts.items()
        }
        for size, site in sites.items():
            _fill(site, *sizes[size])
        for site in sites.values():
            site.call(by_hand.give_back, SHARED_LEASE)
            site.call(time_cycles, 3)  # to warm up
        for size in interleaved(list(sizes), options.rounds or (2 if options.quick else 9)):
            laps = sites[size].call(time_cycles, _CYCLES)
            rounds[size].append({name: _medians(own) for name, own in laps.items()})
        for size, site in sites.items():
            calls = site.call(history.counts)["calls"]
            require(calls == sizes[size][0], f"The {size} queue ended with {calls} calls.")
    return {"sizes": sizes, "rounds": rounds}


def _fill(site, waiting, runs):
    seed_history(site, runs, ["queued"], ["free"])
    site.call(by_hand.take, SHARED_LEASE)
    for start in range(0, waiting, _PARK_BATCH):
        site.call(by_hand.park, ["queued"] * min(_PARK_BATCH, waiting - start))
    site.call(analyze)


def _medians(laps):
    seconds, statements = zip(*laps, strict=True)
    return {"seconds": median(seconds), "statements": median(statements)}


def report(figures):
    rounds = figures["rounds"]
    rows = []
    for name in rounds["small"][0]:
        small, large = ([own[name] for own in rounds[size]] for size in ("small", "large"))
        times = [column(own, "seconds", 1000) for own in (small, large)]
        rows.append(
            (
                name,
                *(spread(own, " ms", 2) for own in times),
                spread(ratios(times[1], times[0]), "x", 2),
                " and ".join(spread(column(own, "statements")) for own in (small, large)),
            )
        )
    sizes = ["{:,} waiting, {:,} runs".format(*figures["sizes"][x]) for x in ("small", "large")]
    parts = [caption(rounds["small"]), table(["", *sizes, "Cost", "Statements"], rows)]
    if "other small" in rounds:
        parts.append(table([f"Cost against: {OTHER_CHECKOUT.lower()}", *sizes], _compared(rounds)))
    return "\n\n".join(parts)


def _compared(rounds):
    def cost(name, size):
        own, other = ([r[name]["seconds"] for r in rounds[x]] for x in (size, f"other {size}"))
        return f"{spread(ratios(own, other), 'x', 2)} of {1000 * median(other):.2f} ms"

    return [(name, cost(name, "small"), cost(name, "large")) for name in rounds["small"][0]]
