"""The growth tasks, in a worker that tells the witness of every statement it sends."""

from contextlib import ExitStack

from celery import signals

import benchmarks.growth.tasks  # noqa: F401
from benchmarks import statements
from tests.harness.inside import record

_watch = ExitStack()


@signals.worker_ready.connect
def _start_watching(**_):
    _watch.enter_context(statements.watching(lambda: record("statement")))
    record("ready")
