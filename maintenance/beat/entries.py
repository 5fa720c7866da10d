"""The entries of `beat_schedule` that no table holds, read from the settings as schedules."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery import Celery, schedules

from maintenance.celery import apps as celery_apps
from maintenance.celery import internals
from maintenance.celery.discovery import followed_tasks
from maintenance.celery.guard import guard_of, is_watched
from maintenance.celery.incoming import SCHEDULE_HEADER
from maintenance.rules.jobs import Job
from maintenance.rules.limits import storable
from maintenance.rules.schedules import Schedule
from maintenance.rules.window import crontab_text
from maintenance.wording import duration

from . import periodic_tasks


def of_watched_tasks(rows: Collection[Schedule] = ()) -> list[Schedule]:
    tasks = followed_tasks()
    sent = periodic_tasks.scheduled_elsewhere() & tasks.keys()
    return read({name for name in sent if is_watched(tasks[name])}, rows)


def read(tasks: Collection[str], rows: Collection[Schedule]) -> list[Schedule]:
    """A beat that was given its scheduler on the command line may have made `rows` of some."""
    taken = {row.name for row in rows} if tasks else ()
    return [
        Schedule(name=storable(name), task=entry["task"], **_timing(entry.get("schedule"), app))
        for app in celery_apps.loaded()
        if app.conf.beat_schedule and not periodic_tasks.drive(app)
        for name, entry in app.conf.beat_schedule.items()
        if name not in taken and entry.get("task") in tasks
    ]


def has_entry(task: Any) -> bool:
    return any(_entries_of(task))


def jobs_of(task: Any) -> dict[str, Job | None]:
    """By name, the job that each of the task's entries sends."""
    return {name: _job(task, name, entry) for name, entry in _entries_of(task)}


def senders_of(task: Any, job: Job) -> list[str]:
    """The entries that a tick with no schedule's name came from. In doubt, all of its task's."""
    jobs = jobs_of(task)
    return [name for name, own in jobs.items() if own and own.id == job.id] or list(jobs)


def _entries_of(task: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, entry in (task.app.conf.beat_schedule or {}).items():
        if entry.get("task") == task.name:
            yield storable(name), entry


def _job(task: Any, name: str, entry: Mapping[str, Any]) -> Job | None:
    with suppress(Exception):  # `key` may be a project's own function
        guard, args, kwargs = guard_of(task), entry.get("args") or (), entry.get("kwargs") or {}
        headers = {**((entry.get("options") or {}).get("headers") or {}), SCHEDULE_HEADER: name}
        return guard.keyed_job(args, kwargs) or guard.scheduled_job(args, kwargs, headers)
    return None


def _timing(when: Any, app: Celery) -> dict[str, Any]:
    """A project's own kind of schedule has no due time that we could know."""
    if type(when) is schedules.schedule and not when.relative:
        when = vars(when)["run_every"]
    if isinstance(when, timedelta | int | float):
        every = when.total_seconds() if isinstance(when, timedelta) else when
        return {"every": every, "description": f"every {duration(every)}"}
    if type(when) is schedules.crontab:
        fields, zone = internals.crontab_fields(when), celery_apps.time_zone(app)
        with suppress(ValueError):  # its date never occurs
            calendar = periodic_tasks.calendar_of(crontab_text(when, zone))
            return {"calendar": calendar, "description": f"{' '.join(fields)} ({zone})"}
    if type(when) is schedules.solar:
        calendar = periodic_tasks.sun(when.event, when.lat, when.lon)
        return {"calendar": calendar, "description": f"{when.event} at {when.lat}, {when.lon}"}
    return {"description": type(when).__name__}
