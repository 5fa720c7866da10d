"""The Celery apps of this process. A parked call remembers its app by name."""

from celery import Celery, current_app

from maintenance.rules.limits import storable

from .internals import active_apps, registered_tasks


def loaded() -> list[Celery]:
    return active_apps()


def name_of(app: Celery) -> str:
    return storable(app.main or "")


def names() -> set[str]:
    return {name_of(app) for app in loaded()}


def is_loaded(name: str) -> bool:
    return name in names()


def find(name: str, task: str) -> Celery | None:
    """The app of that name; among namesakes, one that has the task."""
    apps = [app for app in loaded() if name_of(app) == name]
    return max(apps, key=lambda app: task in registered_tasks(app), default=None)


def time_zone(app: Celery | None = None) -> str:
    return str((app or current_app).conf.timezone or "UTC")
