"""Procrastinate on a site's database."""

import contextlib
import functools
from importlib import import_module

import django
import procrastinate
from django.conf import settings
from django.db import connection

from benchmarks.sites import POOL_SIZE

#: Nothing notifies its worker that a lock is free, and by default it would look every 5 s.
POLL_SECONDS = 0.05

_login = {
    key: value
    for key, value in connection.get_connection_params().items()
    if key in ("dbname", "host", "port", "user", "password")
}
app = procrastinate.App(connector=procrastinate.PsycopgConnector(kwargs=_login))


@functools.cache
def opened():
    return app.open()


def create_tables():
    opened().schema_manager.apply_schema()


def defer_unless_queued(job):
    opened()
    with contextlib.suppress(procrastinate.exceptions.AlreadyEnqueued):
        job.defer()


def work(concurrency=POOL_SIZE):
    django.setup()
    for module in settings.CELERY_IMPORTS:
        import_module(module)
    app.run_worker(concurrency=concurrency, fetch_job_polling_interval=POLL_SECONDS)
