"""The entries of `beat_schedule` that no table holds, read from the settings as schedules."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from celery import Celery, schedules
from celery.beat import BeatLazyFunc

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


class Sent(NamedTuple):
    """What an entry sends, or a tick has brought."""

    args: Any
    kwargs: Any
    headers: Mapping[str, Any]

    def job(self, task: Any) -> Job | None:
        with suppress(Exception):  # `key` may be a project's own function
            guard = guard_of(task)
            return guard.keyed_job(self.args, self.kwargs) or guard.scheduled_job(*self)
        return None


def jobs_of(task: Any) -> dict[str, Job | None]:
    """By name, the job that each of the task's entries sends."""
    return {name: _as_sent_by(name, sent, sent).job(task) for name, sent in _calls_of(task).items()}


def senders_of(task: Any, tick: Sent) -> tuple[list[str], Sent]:
    """The entries that a nameless tick came from, in doubt all, and the call that names its job."""
    calls = _calls_of(task)
    names = [
        name
        for name, sent in calls.items()
        if _fits(sent[:2], tick[:2]) and sent.headers.items() <= tick.headers.items()
    ]
    return (names, _as_sent_by(names[0], calls[names[0]], tick)) if names else (list(calls), tick)


def _calls_of(task: Any) -> dict[str, Sent]:
    return {
        storable(name): Sent(
            entry.get("args") or (),
            entry.get("kwargs") or {},
            (entry.get("options") or {}).get("headers") or {},
        )
        for name, entry in (task.app.conf.beat_schedule or {}).items()
        if entry.get("task") == task.name
    }


def _fits(own: Any, given: Any) -> bool:
    if isinstance(own, list | tuple) and isinstance(given, list | tuple):
        return len(own) == len(given) and all(map(_fits, own, given))
    if isinstance(own, dict) and isinstance(given, dict):
        return own.keys() == given.keys() and all(_fits(own[key], given[key]) for key in own)
    return isinstance(own, BeatLazyFunc) or bool(own == given)


def _as_sent_by(name: str, entry: Sent, call: Sent) -> Sent:
    """An argument that beat works out for each tick must not make a new job of each."""
    lazy = BeatLazyFunc
    args = [None if isinstance(a, lazy) else b for a, b in zip(entry.args, call.args, strict=True)]
    kwargs = {k: None if isinstance(entry.kwargs[k], lazy) else v for k, v in call.kwargs.items()}
    return Sent(args, kwargs, {**call.headers, SCHEDULE_HEADER: name})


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
