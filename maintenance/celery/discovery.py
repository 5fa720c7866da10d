"""Finds the guarded tasks, and guards those named in `MAINTENANCE["TASKS"]`."""

from functools import cache
from importlib import import_module
from typing import Any

from celery import Celery
from django.utils.module_loading import autodiscover_modules

from maintenance.conf import config
from maintenance.values import first_line

from . import apps as celery_apps
from . import internals
from .task import LeasedTask


def guarded_in(app: Celery) -> list[LeasedTask]:
    for task in app.tasks.values():
        _adopt(task)
    return [task for task in app.tasks.values() if isinstance(task, LeasedTask)]


def guarded_tasks() -> dict[str, LeasedTask]:
    """By name, as far as this process can import them."""
    import_problem()
    # Celery's fallback app gets a copy of every shared task, but none of the project's settings.
    apps = sorted(celery_apps.loaded(), key=lambda app: app.main != "default")
    return {
        task.name: task for app in apps if vars(app)["autofinalize"] for task in guarded_in(app)
    }


def all_tasks() -> dict[str, Any]:
    apps = [app for app in celery_apps.loaded() if vars(app)["autofinalize"]]
    return {name: task for app in apps for name, task in app.tasks.items()}


def import_problem() -> str:
    """Import the task modules, and say what went wrong, if anything did."""
    try:
        _import_task_modules()
    except Exception as error:
        return f"{type(error).__name__}: {first_line(error)}"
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
    """From now on, so that a direct call in any process is guarded too."""
    internals.on_every_finalize(_watch)
    for app in celery_apps.loaded():
        if vars(app)["configured"]:
            _watch(app)
        else:
            app.on_after_configure.connect(_watch, weak=False)


def _watch(sender: Celery, **_: Any) -> None:
    app: Any = sender
    if _Adopter not in app.annotations:
        app.annotations = [_Adopter, *app.annotations]
    for task in list(internals.registered_tasks(app).values()):
        _adopt(task)


class _Adopter:
    """Celery has no signal for a new task, but asks its app's annotations about each."""

    @staticmethod
    def annotate(task_class: Any) -> None:
        if task := internals.registered_tasks(task_class.app).get(task_class.name):
            _adopt(task)


def _adopt(task: Any) -> None:
    if task.name in config().tasks and not isinstance(task, LeasedTask):
        own = type(task)
        attributes = {"__module__": own.__module__, "__doc__": own.__doc__}
        task.__class__ = type(
            own.__name__, (LeasedTask, own), {**attributes, "_declares_options": False}
        )
