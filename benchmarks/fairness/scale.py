"""Very many parked calls, set free at once."""

import threading
from contextlib import contextmanager

import psutil

from benchmarks import history
from benchmarks.fairness.systems import WARM_UP, ours
from benchmarks.fairness.work import calls, runs_of, span
from benchmarks.sites import require, wait_for_entries


def resume(options):
    count = 100 if options.quick else 10_000 if options.large else 1000
    with ours.running("own") as site:
        site.manage("maintenance", "pause", "--all", "--for", "2h")
        ours.send(site, "resumed", [{"tenant": number} for number in range(count)])
        ours.wait_until_stored(site, count)
        site.manage("maintenance", "resume", "--all", timeout=60 + count / 20)
        site.wait_until(
            lambda: not site.call(history.counts)["calls"],
            "every call to run",
            timeout=60 + count / 10,
            interval=1,
        )
        runs, wakes = site.witness.events("ran")[WARM_UP:], site.witness.events("wake")
    require(sorted(run["tenant"] for run in runs) == [*range(count)], "Calls did not run once.")
    return {
        (f"Resuming {count:,} tenants' calls: wakes per call", ""): len(wakes) / count,
        (f"Resuming {count:,} tenants' calls: speed", "/s"): count / span(runs),
    }


def fan_out(options):
    figures = {}
    for count in [200] if options.quick else [20_000, 200_000] if options.large else [2000]:
        with ours.running("serial") as site, _memory_of(site) as readings:
            ours.hold(site, "serial")
            ours.send(site, "serial", calls("fan", count))
            ours.wait_until_stored(site, count + 1)
            cpu = -_cpu_seconds(site)
            site.open_gate("held")
            wait_for_entries(site, WARM_UP + 2 + count)
            cpu += _cpu_seconds(site)
            runs = runs_of(site, "fan")
        require(len(runs) == count, f"{len(runs)} of {count} calls ran.")
        title = f"A fan-out of {count:,} behind one holder"
        figures[f"{title}: time per call", " ms"] = 1000 * span(runs) / count
        figures[f"{title}: the worker's CPU per call", " ms"] = 1000 * cpu / count
        figures[f"{title}: the worker's largest process", " MB"] = max(readings) / 1e6
    return figures


def _worker_processes(site):
    worker = next(process for process in site.processes if process.name.startswith("worker"))
    return [psutil.Process(worker.pid), *worker.children()]


def _cpu_seconds(site):
    return sum(sum(process.cpu_times()[:2]) for process in _worker_processes(site))


@contextmanager
def _memory_of(site):
    processes, readings, done = _worker_processes(site), [], threading.Event()

    def watch():
        while not (readings and done.wait(0.5)):
            readings.append(max(process.memory_info().rss for process in processes))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
