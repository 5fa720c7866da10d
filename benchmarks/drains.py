"""Reads the witness's record of a worker that drained a queue of numbered calls."""

from itertools import groupby
from operator import itemgetter

from benchmarks.sites import require


def runs_of(site, count):
    """Return the runs in order of time, having checked that each call ran exactly once."""
    runs = sorted(site.witness.events("ran"), key=itemgetter("at"))
    numbers = sorted(run["number"] for run in runs)
    require(numbers == list(range(count)), f"{count} calls did not run once each.")
    return runs


def per_second(runs):
    return (len(runs) - 1) / (runs[-1]["at"] - runs[0]["at"])


def cpu_per_run(runs):
    """Return the seconds of CPU that the pool's processes spent from one run to their next."""
    by_process = groupby(sorted(runs, key=itemgetter("pid", "at")), itemgetter("pid"))
    readings = [[run["cpu"] for run in own] for _, own in by_process]
    return sum(own[-1] - own[0] for own in readings) / (len(runs) - len(readings))
