"""System checks. None needs a database or a broker, since a worker runs them as it starts."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .alerts.targets import targets_of
from .beat import periodic_tasks
from .celery.discovery import all_tasks, guarded_tasks, import_problem
from .celery.guard import guard_of
from .celery.task import LeasedTask
from .conf import Config, database_alias, is_pattern, parse
from .rules.options import OPTION_NAMES
from .store.dialects import dialect_of

_Messages = Iterator[checks.CheckMessage]


def check_project(**_: Any) -> list[checks.CheckMessage]:
    parsed, problems = parse(getattr(settings, "MAINTENANCE", {}))
    if problems:  # everything below reads the setting
        return [_message("E001", problem, "Correct it or remove it.") for problem in problems]
    return [*_database(parsed), *_notify(parsed), *_tasks(parsed)]


def _message(code: str, text: str, hint: str) -> checks.CheckMessage:
    level = checks.ERROR if code.startswith("E") else checks.WARNING
    hint = f"{hint} See docs/monitoring.md#{code.lower()}."
    return checks.CheckMessage(level, text, hint, id=f"maintenance.{code}")


def _database(parsed: Config) -> _Messages:
    connection = connections[database_alias()]
    if not parsed.sweep and connection.settings_dict["ENGINE"] == "django.db.backends.dummy":
        return  # a worker with no database
    try:
        dialect_of(connection.vendor)
    except ImproperlyConfigured as error:
        yield _message("E003", str(error), "Name another alias in MAINTENANCE['DATABASE'].")


def _notify(parsed: Config) -> _Messages:
    for target in targets_of(parsed.notify):
        if target.is_mail:
            if not settings.ADMINS:
                text = "MAINTENANCE['NOTIFY'] mails the admins, but ADMINS is empty."
                yield _message("W004", text, "Add an address to ADMINS.")
        elif not find_spec("apprise"):
            text = f"{target.label} in MAINTENANCE is an Apprise URL, but Apprise is not installed."
            yield _message("E004", text, "Install this package's `apprise` extra.")
        elif not target.is_valid_url():
            text = f"{target.label} in MAINTENANCE is not a URL that Apprise accepts."
            yield _message("E005", text, "`apprise --dry-run --body test URL` says why.")


def _tasks(parsed: Config) -> _Messages:
    if problem := import_problem():  # a broken task module must not keep `migrate` from running
        text = f"The tasks cannot be checked, because loading them raised {problem}."
        yield _message("W005", text, "A worker would meet the same error.")
        return
    guarded = guarded_tasks()
    yield from _lease_names(parsed, guarded)
    tasks = all_tasks() | guarded
    for name in sorted(parsed.tasks.keys() - tasks.keys()):
        close = get_close_matches(name, tasks, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "Is its module in Celery's `imports`?"
        text = f"MAINTENANCE['TASKS'] names {name!r}, which is no task, so it guards nothing."
        yield _message("W001", text, hint)
    for _, task in sorted(tasks.items()):
        yield from _options(task)
    yield from _unseen_schedules(guarded)


def _lease_names(parsed: Config, guarded: dict[str, LeasedTask]) -> _Messages:
    declared: set[str] = set()
    for task in guarded.values():
        with suppress(ImproperlyConfigured):  # E002
            spec = guard_of(task).spec
            declared.update(spec.leases if spec.fixed else ())
    for key, names in (("SLOTS", parsed.slots.keys()), ("RATES", parsed.rates.keys())):
        unnamed = {lease.strip().casefold(): lease for lease in sorted(declared - names)}
        for name in sorted(names - declared):
            close = get_close_matches(name.strip().casefold(), unnamed, n=1, cutoff=0.85)
            if close and not is_pattern(name):
                text = f"MAINTENANCE[{key!r}] names {name!r}, which no task declares."
                yield _message("W006", text, f"Did you mean {unnamed[close[0]]!r}?")


def _options(task: Any) -> _Messages:
    if not isinstance(task, LeasedTask):
        if "lease" in vars(type(task)):
            text = f"Task {task.name} has a `lease`, but is not guarded."
            yield _message("W003", text, "Add base=LeasedTask.")
        return
    try:
        guard_of(task)
    except ImproperlyConfigured as error:
        yield _message("E002", str(error), "Correct the task's options.")
    # Celery turns any keyword of the decorator into an attribute, and says nothing.
    for name in sorted(vars(type(task)).keys() - {*OPTION_NAMES, *dir(LeasedTask)}):
        if close := get_close_matches(name.lower(), OPTION_NAMES, n=1, cutoff=0.85):
            text = f"Task {task.name} sets `{name}`, which is not an option."
            yield _message("W003", text, f"Did you mean `{close[0]}`?")


def _unseen_schedules(guarded: dict[str, LeasedTask]) -> _Messages:
    for name in sorted(periodic_tasks.scheduled_elsewhere() & guarded.keys()):
        try:
            spec = guard_of(guarded[name]).spec
        except ImproperlyConfigured:
            continue  # E002
        if not (spec.options.stale_after or spec.watched):
            yield _message(
                "W002",
                f"Task {name} is in beat_schedule, where status cannot see it. "
                "It would look healthy if beat stopped.",
                "Give it `stale_after`, or set Celery's `beat_scheduler` to django-celery-beat's "
                "DatabaseScheduler.",
            )
