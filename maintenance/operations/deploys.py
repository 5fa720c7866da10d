"""What a deploy, a rename, an uninstall or a restored backup asks of an operator."""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.core.management.base import CommandError
from django.db import connections

from maintenance.celery import requeueing
from maintenance.exceptions import OperationError, StoreUnavailableError
from maintenance.models import Call
from maintenance.rules.records import Pause, Scope, StreakEnd
from maintenance.rules.stages import WAITING, Stage
from maintenance.store import database, operations, orm, sweeping
from maintenance.store.operations import Operator
from maintenance.wording import plural

from . import actions

logger = logging.getLogger("maintenance")

_RENEWED_SECONDS = 300
_REQUEUED = (WAITING | {Stage.STANDBY}) - {Stage.RESTORED}


@contextmanager
def paused(scope: Scope, name: str, length: float | None, by: Operator) -> Iterator[Pause]:
    """A pause for the block. With no `length` it is renewed, so it outlives a kill only briefly."""
    pause = actions.pause(scope, name, length or _RENEWED_SECONDS, by, secrets.token_hex(16))
    over = threading.Event()

    def renew() -> None:
        while not over.wait(_RENEWED_SECONDS / 10):
            with suppress(StoreUnavailableError):
                operations.prolong(pause.token, _RENEWED_SECONDS)

    if length is None:
        threading.Thread(target=renew, name="maintenance-pause", daemon=True).start()
    try:
        yield pause
    finally:
        over.set()
        try:
            if not actions.end_own_pause(pause, by):
                logger.warning("The pause ran out, or was ended, before the program had finished.")
        except StoreUnavailableError as error:
            logger.warning("The pause could not be ended, and will run out by itself: %s", error)


def requeue(task: str | None, new_name: str | None, by: Operator, *, force: bool) -> Counter[str]:
    """Hand the parked calls of a task, or of all, back to the broker. Returns how many, by task."""
    counts = Counter[str]()
    with database.main.kept_open():
        sweeping.look_for_restore()
        sweeping.sweep_calls()  # so that what has expired is not sent
        parked = _parked(task, _REQUEUED)
        for name, app in {(name, app) for _, name, app in parked}:
            requeueing.app_for(app, new_name or name, must_know=not force)
        for name, call_ids in _by_task(parked).items():
            detail = plural(len(call_ids), "call") + (f" as {new_name}" if new_name else "")
            # The record comes first, so that no call is ever sent without one.
            operations.record(by, "requeue", Scope.TASK, name, detail)
            for start in range(0, len(call_ids), sweeping.BATCH):
                calls = operations.withdraw(call_ids[start : start + sweeping.BATCH])
                requeueing.requeue(calls, new_name)
                counts[name] += sum(call.has_message for call in calls)
    return counts


def restored_calls(task: str | None = None) -> dict[str, list[str]]:
    """By task, the ids of the calls that came back with a backup."""
    sweeping.look_for_restore()
    return _by_task(_parked(task, {Stage.RESTORED}))


def decide_restored(task: str | None, by: Operator, *, run: bool) -> Counter[str]:
    """Queue the restored calls of a task, or of all, or drop them. Returns how many, by task."""
    with database.main.kept_open():
        calls = restored_calls(task)
        if not calls:
            raise OperationError(f"No restored call{f' of {task!r}' if task else ''} is waiting.")
        for name, call_ids in calls.items():
            detail = f"{'ran' if run else 'dropped'} {plural(len(call_ids), 'restored call')}"
            operations.record(by, "restored", Scope.TASK, name, detail)
            if run:
                operations.run_restored(call_ids)
            else:
                sweeping.cancel(call_ids, StreakEnd.REVOKED)
    return Counter({name: len(call_ids) for name, call_ids in calls.items()})


def refuse_to_strand_calls(using: str, plan: Any = None, **_: Any) -> None:
    """Before `migrate`: older tables, or none, could not give parked calls back."""
    connection = connections[using]
    undone = any(back and step.app_label == "maintenance" for step, back in plan or ())
    if undone and "maintenance_call" in connection.introspection.table_names():
        with connection.cursor() as cursor:  # not the model, whose columns may not exist yet
            cursor.execute(
                "SELECT COUNT(*) FROM maintenance_call WHERE has_message AND stage <> %s",
                [Stage.DROPPED.value],
            )
            if parked := cursor.fetchone()[0]:
                raise CommandError(
                    f"Migrating `maintenance` back would lose {plural(parked, 'parked call')}. "
                    "Stop the workers, then run `manage.py maintenance requeue`."
                )


@orm.on_project_connection
def _parked(task: str | None, stages: Collection[Stage]) -> list[tuple[str, str, str]]:
    """The id, task and app of each, oldest first."""
    calls = Call.objects.filter(stage__in=[*map(str, stages)], **({"task": task} if task else {}))
    return list(calls.exclude(kind="inline").order_by("sequence").values_list("id", "task", "app"))


def _by_task(calls: list[tuple[str, str, str]]) -> dict[str, list[str]]:
    by_task: dict[str, list[str]] = {}
    for call_id, task, _ in calls:
        by_task.setdefault(task, []).append(call_id)
    return by_task
