"""What a schedule sends: which job that is, and how to send it once more. None of it is shown."""

import json
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from maintenance.celery import apps as celery_apps
from maintenance.celery.discovery import all_tasks, followed_tasks, guarded_tasks
from maintenance.celery.guard import guard_of
from maintenance.celery.incoming import SCHEDULE_HEADER
from maintenance.celery.messages import custom_headers_in
from maintenance.conf import config
from maintenance.rules import twins
from maintenance.rules.calls import Call
from maintenance.rules.digests import digest
from maintenance.rules.jobs import Job
from maintenance.rules.leases import Leases
from maintenance.rules.schedules import Schedule, ScheduleState
from maintenance.store import schedules as stored

from . import periodic_tasks

logger = logging.getLogger("maintenance")


class ScheduledJob(NamedTuple):
    job: Job
    lease_set: tuple[str, ...]
    shared: tuple[str, ...]


class ScheduledCalls:
    """Reads what these schedules send, and fills in their `call` and `route`."""

    def __init__(self, schedules: Collection[Schedule]) -> None:
        self._rows = periodic_tasks.sent_by(schedules)
        self._tasks = followed_tasks()
        for schedule in schedules:
            # The row may have been edited or deleted since the schedule was read.
            if (row := self._rows.get(schedule.id)) and row["task"] == schedule.task:
                route = (row[column] or "" for column in ("queue", "exchange", "routing_key"))
                schedule.call, schedule.route = _call_digest(row), digest(*route)

    def job_of(self, schedule: Schedule) -> ScheduledJob | None:
        """None if this process lacks the task, or the arguments do not name a job."""
        if not (schedule.call and (task := self._tasks.get(schedule.task))):
            return None
        job, leases = None, Leases()
        with suppress(Exception):  # `key` and `lease` may be a project's own functions
            args, kwargs, headers = periodic_tasks.arguments_in(self._rows[schedule.id])
            guard, named = guard_of(task), {**headers, SCHEDULE_HEADER: schedule.name}
            job = guard.keyed_job(args, kwargs) or guard.scheduled_job(args, kwargs, named)
            leases = guard.leases(args, kwargs)
        return job and ScheduledJob(job, *leases)

    def expiry_of(self, schedule: Schedule) -> float | None:
        """The seconds after which each of its ticks expires, if they do."""
        return self._rows.get(schedule.id, {}).get("expire_seconds") or None


def unseen_tasks() -> set[str]:
    """The tasks whose ticks are never seen."""
    return set() if config().watch else plain_tasks()


def plain_tasks() -> set[str]:
    """The tasks that this process or a worker has, with no options of ours."""
    guarded = guarded_tasks()
    return (all_tasks().keys() | stored.unguarded_tasks()) - guarded.keys()


def twin_key_as(tick: Call, metadata: str, schedule: str) -> str:
    """The twin key that a parked tick would have had under another schedule name."""
    app = celery_apps.find(tick.origin.app, tick.task)
    if app is None:
        return tick.origin.twin
    sent = {**custom_headers_in(metadata), SCHEDULE_HEADER: schedule}
    headers = twins.identifying(sent, config().ignore_headers)
    return twins.in_series(tick.origin.twin, tick.task, app.main, headers)


def send_tick(state: ScheduleState, app_name: str) -> None:
    """As beat would. If this fails, the tick is still owed, and so its job turns overdue."""
    app: Any = celery_apps.find(app_name, state.task)
    try:
        name, args, kwargs, options = periodic_tasks.call_of(state.task, state.row_id or 0)
        options["headers"][SCHEDULE_HEADER] = name
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            options.update(connection=connection, retry=False)
            if state.task in app.tasks and not app.conf.task_always_eager:
                app.tasks[state.task].apply_async(args, kwargs, **options)
            else:
                app.send_task(state.task, args, kwargs, **options)
    except Exception as error:  # named by class alone, since its text may quote an argument
        logger.warning("Could not send %r as edited (%s).", state.name, type(error).__name__)


def _call_digest(row: Mapping[str, Any]) -> str:
    try:
        sent = json.dumps(periodic_tasks.arguments_in(row), sort_keys=True)
    except (TypeError, ValueError):
        sent = repr((row["args"], row["kwargs"], row["headers"]))
    return digest(row["task"], sent)
