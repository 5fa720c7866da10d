"""Finds the guarded tasks, and guards those named in `MAINTENANCE["TASKS"]`."""

from functools import cache
from importlib import import_module
from typing import Any

from celery import Celery
from django.utils.module_loading import autodiscover_modules

from maintenance.conf import config
from maintenance.values import describe_error

from . import apps as celery_apps
from . import internals
from .task import LeasedTask


def guarded_in(app: Celery) -> list[LeasedTask]:
    for task in app.tasks.values():
        _adopt(task)
    return [task for task in app.tasks.values() if isinstance(task, LeasedTask)]


def guarded_tasks() -> dict[str, LeasedTask]:
    """By name, as far as this process can import them. Those with `lease=[]` are among them."""
    import_problem()
    return {task.name: task for app in _readable_apps() for task in guarded_in(app)}


def followed_tasks() -> dict[str, Any]:
    """The tasks whose ticks are put on record. Under `WATCH`, that is all of them."""
    guarded = guarded_tasks()
    return all_tasks() | guarded if config().watch else guarded


def all_tasks() -> dict[str, Any]:
    return {name: task for app in _readable_apps() for name, task in app.tasks.items()}


def _readable_apps() -> list[Celery]:
    # Celery's fallback app gets a copy of every shared task, but none of the project's settings.
    apps = sorted(celery_apps.loaded(), key=lambda app: app.main != "default")
    return [app for app in apps if internals.finalizes_itself(app)]


def import_problem() -> str:
    """Import the task modules, and say what went wrong, if anything did."""
    try:
        _import_task_modules()
    except Exception as error:
        return describe_error(error)
    return ""


@cache
def _import_task_modules() -> None:
    # Not the loader's import_default_modules(): that runs the system checks, which call this.
    autodiscover_modules("tasks")
    for app in celery_apps.loaded():
        for module in (*app.conf.imports, *app.conf.include):
            import_module(module)


@cache
def adopt_listed_tasks() -> None:
    """Guard them in every app, present or future, so that a direct call is guarded too."""
    internals.on_every_finalize(_adopt_all_of)
    for app in celery_apps.loaded():
        if internals.is_configured(app):
            _adopt_all_of(app)
        else:
            app.on_after_configure.connect(_adopt_all_of, weak=False)


def _adopt_all_of(sender: Celery, **_: Any) -> None:
    internals.on_new_task(sender, _adopt)
    for task in list(internals.registered_tasks(sender).values()):
        _adopt(task)


def _adopt(task: Any) -> None:
    if task.name in config().tasks and not isinstance(task, LeasedTask):
        own = type(task)
        attributes = {"__module__": own.__module__, "__doc__": own.__doc__}
        task.__class__ = type(
            own.__name__, (LeasedTask, own), {**attributes, "_declares_options": False}
        )
