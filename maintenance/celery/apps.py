"""The Celery apps of this process. A parked call remembers its app by name."""

from celery import Celery
from celery._state import _get_active_apps  # type: ignore[attr-defined]

from maintenance.rules.limits import storable


def loaded() -> list[Celery]:
    return list(_get_active_apps())


def name_of(app: Celery) -> str:
    return storable(app.main or "")


def is_loaded(name: str) -> bool:
    return any(name_of(app) == name for app in loaded())


def find(name: str, task: str) -> Celery | None:
    """The app of that name; among namesakes, one that has the task."""
    apps = [app for app in loaded() if name_of(app) == name]
    return max(apps, key=lambda app: task in app._tasks, default=None)  # type: ignore[attr-defined]
