"""Tells "Run selected tasks" in beat's admin from beat itself, which sends the same header."""

import inspect
from typing import Any

from celery import signals

from maintenance.celery.discovery import followed_tasks
from maintenance.celery.incoming import BY_HAND_HEADER, SCHEDULE_HEADER


def connect() -> None:
    signals.before_task_publish.connect(_mark)


def _mark(sender: str, headers: dict[str, Any], **_: Any) -> None:
    if SCHEDULE_HEADER in headers and _sent_by_the_admin() and sender in followed_tasks():
        headers[BY_HAND_HEADER] = True


def _sent_by_the_admin() -> bool:
    # The action sends no signal, and importing its class to wrap it would register beat's admin.
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "django_celery_beat.admin":
        frame = frame.f_back
    return frame is not None
