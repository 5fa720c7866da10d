"""DBOS on a site's database."""

import functools
import threading

from dbos import DBOS, DBOSClient
from django.conf import settings
from sqlalchemy import URL

from benchmarks.fairness.work import IO_SLOTS, work

POLL_SECONDS = 0.002
QUEUES = {
    "io": {"global_concurrency": IO_SLOTS, "partition_concurrency": 1},
    "shared": {"global_concurrency": 1, "partition_concurrency": 1},
    "serial": {"global_concurrency": 1},
}


def _url():
    database = settings.DATABASES["default"]
    parts = (database[key] or None for key in ("USER", "PASSWORD", "HOST", "PORT", "NAME"))
    return URL.create("postgresql", *parts).render_as_string(hide_password=False)


def serve(queue):
    DBOS(config={"name": "benchmark", "system_database_url": _url(), "log_level": "WARNING"})
    DBOS.workflow(name="work")(work)
    DBOS.launch()
    DBOS.register_queue(queue, polling_interval_sec=POLL_SECONDS, **QUEUES[queue])
    print("Serving.")
    threading.Event().wait()


@functools.cache
def _client():
    return DBOSClient(system_database_url=_url())


def send(queue, call):
    options = {"queue_name": queue, "workflow_name": "work"}
    if "partition_concurrency" in QUEUES[queue]:
        options["queue_partition_key"] = call["tenant"]
    _client().enqueue(options, **call)
