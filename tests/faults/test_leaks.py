"""A worker uses no more after ten thousand runs than after five hundred."""

import psutil
import pytest
from celery import current_app

from tests.faults.steps import POOLS
from tests.harness import wait_until

pytestmark = pytest.mark.servers("redis-server")

RUNS = 10_000
#: Each of three processes opens five files to send its first wake, maybe after the warm-up.
LATE_FILES = 3 * 5


def send_brief_calls(count):
    for number in range(count):
        # Every twentieth wants the lease of the one before it, so that some are parked.
        current_app.send_task("brief", [number - (number % 20 == 1)], ignore_result=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("pool", POOLS)
def test_many_runs_leak_no_threads_files_or_connections(make_site, postgresql, pool):
    # For speed: otherwise some pools idle between batches, and each greenlet builds a backend.
    settings = {"CELERY_WORKER_PREFETCH_MULTIPLIER": 0, "CELERY_RESULT_BACKEND_THREAD_SAFE": True}
    site = make_site(ttl=30, settings=settings)
    worker = site.worker(pool=pool)
    processes = [psutil.Process(worker.pid), *worker.children()]

    def succeeded():
        sql = "SELECT count(*) FROM maintenance_run WHERE result = 'succeeded'"
        return postgresql.query(sql, database=site.database.name)[0][0]

    def run_until(total):
        site.call(send_brief_calls, total - succeeded())
        # Each wait is for progress alone, so that a slow machine is no failure.
        while (done := succeeded()) < total:
            site.wait_until(lambda: succeeded() > done, f"over {done} runs", interval=0.25)
        assert done == total

    def usage():
        return (
            sum(process.num_threads() for process in processes),
            sum(process.num_fds() for process in processes),
            len(postgresql.connections_to(site.database.name)),
        )

    run_until(500)
    threads, files, connections = usage()
    limits = threads, files + LATE_FILES, connections
    for total in range(1000, RUNS + 1, 1000):
        run_until(total)

    wait_until(
        lambda: all(used <= limit for used, limit in zip(usage(), limits, strict=True)),
        f"threads, files and connections to be within {limits}",
        explain=lambda: f"They are {usage()}.",
    )
