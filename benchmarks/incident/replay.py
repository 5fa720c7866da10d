"""Plays the scenario on one site for each contender given, all at the same time."""

import time
from contextlib import ExitStack

from celery import current_app

from benchmarks import guards
from benchmarks.incident import scenario, testimony
from benchmarks.sites import REDIS_URL, require, start_worker

#: Longer than any contender leaves a call lying, so silence means that the backlog is used up.
_QUIET_SECONDS = guards.RETRY_SECONDS + 1.5
_PROCRASTINATE = "from benchmarks import procrastinate_app as module; module.{}()"


def replay(contenders, backups):
    with ExitStack() as stack:
        sites = [stack.enter_context(_site(contender, backups)) for contender in contenders]
        for contender, site in zip(contenders, sites, strict=True):
            _start_worker(contender, site)
        for site in sites:
            site.call(send_probe)
            site.wait_for_event("ready")
        for site in sites:
            site.beat(scheduler="benchmarks.incident.beat:WitnessedScheduler", wait=False)
        for site in sites:
            over = site.directory / "gates" / scenario.OVER
            timeout = 60 + backups * scenario.PERIODS["backup"]
            site.wait_until(over.exists, "the replay to end", timeout=timeout, interval=0.5)
        return [_testimony(site) for site in sites]


def send_probe():
    current_app.tasks["probe"].apply_async()


def _site(contender, backups):
    schedule = {task: {"task": task, "schedule": every} for task, every in scenario.PERIODS.items()}
    site = contender.site(
        "benchmarks.incident.tasks", BACKUPS=backups, CELERY_BEAT_SCHEDULE=schedule
    )
    cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": REDIS_URL}
    site.settings["CACHES"] = {"default": cache | {"KEY_PREFIX": site.broker.prefix}}
    return site


def _start_worker(contender, site):
    if contender.guard is guards.procrastinate_job:
        tables = site.spawn("tables", ["-c", _PROCRASTINATE.format("create_tables")])
        require(tables.wait() == 0, tables.describe())
        site.spawn("worker", ["-c", _PROCRASTINATE.format("work")])
    else:
        start_worker(site)


def _testimony(site):
    def quiet():
        return time.time() - site.witness.path.stat().st_mtime > _QUIET_SECONDS

    site.wait_until(quiet, "the backlog to run out", timeout=300, interval=0.5)
    for process in site.processes:
        require("Traceback" not in process.log, process.describe())
    return testimony.summarize(site.witness.events())
