"""Throw-away Django sites with real workers and beat, for tests, chaos runs and benchmarks.

    with Site(tasks="tests.e2e.tasks") as site:
        site.worker()
        call = site.send("backup")
        assert site.result(call) == "done"

Task modules are named, never imported, by the code that drives a site: importing one would register
its tasks with every Celery app of that process. Task bodies use `tests.harness.inside`.
"""

from tests.harness.process import Process
from tests.harness.site import Site
from tests.harness.waiting import wait_until

__all__ = ["Process", "Site", "wait_until"]
