"""Notices edits to beat's tables as they are made, so that no sweeper has to be running."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import transaction
from django.db.models.signals import post_delete, post_save, pre_save

from maintenance.celery.discovery import guarded_tasks
from maintenance.celery.task import is_guarded
from maintenance.exceptions import StoreUnavailableError
from maintenance.store import database
from maintenance.store import schedules as stored

from . import admin_runs, periodic_tasks
from .calls import unseen_tasks
from .tracking import reconcile


def connect() -> None:
    admin_runs.connect()
    model = periodic_tasks.model
    pre_save.connect(_before_beat_records_a_tick, sender=model("PeriodicTask"))
    for signal in (post_save, post_delete):
        signal.connect(_on_change, sender=model("PeriodicTask"))
    for kind in ("Interval", "Crontab", "Solar", "Clocked"):
        post_save.connect(_on_timing_change, sender=model(f"{kind}Schedule"))
    post_save.connect(_on_bulk_change, sender=model("PeriodicTasks"))


def _before_beat_records_a_tick(instance: Any, using: str, raw: bool = False, **_: Any) -> None:
    """A schedule with no stored state counts from `last_run_at`, which beat is about to move."""
    name, task = instance.name, instance.task
    # Not for a watched task: beat itself would then wait for our database.
    if instance.no_changes and not raw and is_guarded(guarded_tasks().get(task)):
        _reconcile_on_commit(lambda: {} if stored.is_tracked(name) else {name: task}, using)


def _on_change(instance: Any, using: str, raw: bool = False, **_: Any) -> None:
    # Beat sets `no_changes` when it only saves its run count.
    if not (raw or (instance.no_changes and instance.enabled)):
        _reconcile_on_commit({instance.name: instance.task}.copy, using)


def _on_timing_change(instance: Any, using: str, created: bool, raw: bool, **_: Any) -> None:
    if not (raw or created):
        rows = instance.periodictask_set.using(using).values_list("name", "task")
        _reconcile_on_commit(lambda: dict(rows), using)


def _on_bulk_change(using: str, raw: bool = False, **_: Any) -> None:
    """Beat's admin actions say only that something changed. Every edit comes here: stay cheap."""

    def switched_on_or_off() -> dict[str, str]:
        # By name alone, since a state keeps its task until the schedule is back.
        off, known = periodic_tasks.disabled(), stored.disabled()
        names = off.keys() ^ known.keys()
        unseen = unseen_tasks() if names else ()
        return {n: task for n, task in (known | off).items() if n in names and task not in unseen}

    if not raw:
        _reconcile_on_commit(switched_on_or_off, using)


def _reconcile_on_commit(find_edited: Callable[[], dict[str, str]], using: str) -> None:
    """`find_edited` gives each edited schedule's task, by name.

    This never fails the edit, since sweepers make up for whatever fails here.
    """

    def attempt() -> None:
        with suppress(StoreUnavailableError), database.main.kept_open():
            if edited := find_edited():
                reconcile(set(edited.values()), list(edited))

    transaction.on_commit(attempt, using=using, robust=True)
