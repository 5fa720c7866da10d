"""The load that idle workers put on the database."""

import contextlib
import time

import psutil

from benchmarks.figures import table
from benchmarks.sites import new_site, require

_STARTED_TOGETHER = 5


def measure(options):
    count, seconds = (5, 3) if options.quick else (50, 30)
    with new_site("benchmarks.growth.watched") as site:
        server = _server_process(site)
        baseline = _cpu_share(server, seconds / 3)
        workers = []
        while len(workers) < count:
            # The solo pool sweeps like any other, and spares fifty pools their memory.
            workers += [site.worker(pool="solo", wait=False) for _ in range(_STARTED_TOGETHER)]
            site.wait_for_event("ready", count=len(workers))
        site.wait_until(lambda: len(_sweeping(site, 0, time.time())) == count, "first sweeps")
        began = time.time()
        share = _cpu_share(server, seconds)
        ended = time.time()
        require(len(_sweeping(site, began, ended)) == count, "A worker stopped sweeping.")
        sent = len(_statements(site, began, ended))
    return {
        "sweepers": count,
        "per_second": sent / (ended - began),
        "cpu": share,
        "cpu_before": baseline,
    }


def _statements(site, began, ended):
    return [entry for entry in site.witness.events("statement") if began <= entry["at"] <= ended]


def _sweeping(site, began, ended):
    return {entry["pid"] for entry in _statements(site, began, ended)}


def _server_process(site):
    """Return PostgreSQL's main process, if that runs on this machine."""
    with site.database.connect() as connection, contextlib.suppress(psutil.Error):
        backend = psutil.Process(connection.info.backend_pid)
        if backend.name().startswith("postgres"):
            return backend.parent()
    return None


def _cpu_share(server, seconds):
    """Watch for so long, and return the share of one core that the whole server used."""
    before, started = server and _cpu_seconds(server), time.monotonic()
    time.sleep(seconds)
    return server and (_cpu_seconds(server) - before) / (time.monotonic() - started)


def _cpu_seconds(server):
    total = 0
    for process in [*server.children(), server]:
        with contextlib.suppress(psutil.NoSuchProcess):
            # The last two are of ended children, such as connections that have closed.
            total += sum(process.cpu_times()[:4])
    return total


def report(figures):
    shares = (figures["cpu"], figures["cpu_before"])
    row = (
        figures["sweepers"],
        f"{figures['per_second']:.1f}",
        *("not on this machine" if share is None else f"{share:.1%} of a core" for share in shares),
    )
    return table(["Idle workers", "Statements a second", "Database CPU", "With no worker"], [row])
