"""What a deploy, a rename, an uninstall or a restored backup asks of an operator."""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from django.core.management.base import CommandError
from django.db import connections
from django.db.models import F

from maintenance.celery import requeueing
from maintenance.exceptions import OperationError, StoreUnavailableError
from maintenance.models import Call
from maintenance.rules.records import Pause, Scope, StreakEnd
from maintenance.rules.stages import WAKING, Stage
from maintenance.store import database, operations, orm, sweeping
from maintenance.store.auditing import Operator
from maintenance.store.batching import batches
from maintenance.wording import plural

from . import actions

logger = logging.getLogger("maintenance")

_RENEWED_SECONDS = 300


class Parked(NamedTuple):
    id: str
    task: str
    app: str
    stage: str


class Requeued(NamedTuple):
    counts: Counter[str]  # by task
    woken: int  # calls whose wakes may still be in the broker


@contextmanager
def paused(
    scope: Scope, name: str, length: float | None, by: Operator, detail: str
) -> Iterator[Pause]:
    """A pause for the block. With no `length` it is renewed, so it outlives a kill only briefly."""
    token, over = secrets.token_hex(16), threading.Event()

    def renew() -> None:
        while not over.wait(_RENEWED_SECONDS / 10):
            with suppress(StoreUnavailableError):
                operations.prolong(token, _RENEWED_SECONDS)

    pause = None
    try:  # from here, since a signal can arrive just after the pause has committed
        pause = actions.pause(scope, name, length or _RENEWED_SECONDS, by, token, detail)
        if length is None:
            threading.Thread(target=renew, name="maintenance-pause", daemon=True).start()
        yield pause
    finally:
        over.set()
        try:
            if not operations.resume(scope, name, by, token) and pause:
                logger.warning("The pause ran out, or was ended, before the work was done.")
            sweeping.sweep_calls()
        except StoreUnavailableError as error:
            logger.warning("The pause may be in force still, and will run out: %s", error)


def requeue(task: str | None, new_name: str | None, by: Operator, *, force: bool) -> Requeued:
    """Hand the parked calls of a task, or of all, back to the broker."""
    with database.main.kept_open():
        sweeping.look_for_restore()
        parked = _parked(task, operations.REQUEUED)
        for name, app in {(call.task, call.app) for call in parked if call.stage != Stage.EXPIRED}:
            requeueing.app_for(app, new_name or name, must_know=not force)
        woken = sum(call.stage in WAKING for call in parked)
        if not parked:
            return Requeued(Counter(), 0)
        # Under a pause no call starts, and none is woken because the one ahead has left.
        with paused(Scope.TASK if task else Scope.ALL, task or "", None, by, "to requeue calls"):
            return Requeued(_requeue(_parked(task, operations.REQUEUED), new_name, by), woken)


def _requeue(parked: list[Parked], new_name: str | None, by: Operator) -> Counter[str]:
    # The records come first, so that no call is ever sent without one.
    for name, count in Counter(c.task for c in parked if c.stage != Stage.EXPIRED).items():
        detail = plural(count, "call") + (f" as {new_name}" if new_name else "")
        operations.record(by, "requeue", Scope.TASK, name, detail)
    counts = Counter[str]()
    for batch in batches(parked, sweeping.BATCH):
        calls = operations.still_parked([call.id for call in batch])
        requeueing.requeue(calls, new_name)
        counts.update(call.task for call in calls if call.has_message)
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
                "SELECT COUNT(*) FROM maintenance_call "
                "WHERE has_message AND (stage NOT IN (%s, %s, %s) OR rerun)",
                [Stage.DROPPED.value, Stage.RUNNING.value, Stage.SUSPENDED.value],
            )
            if parked := cursor.fetchone()[0]:
                raise CommandError(
                    f"Migrating `maintenance` back would lose {plural(parked, 'parked call')}. "
                    "Stop the workers, then run `manage.py maintenance requeue`."
                )


@orm.on_project_connection
def _parked(task: str | None, stages: Collection[Stage]) -> list[Parked]:
    """Oldest first."""
    calls = Call.objects.filter(stage__in=[*map(str, stages)], **({"task": task} if task else {}))
    ordered = calls.exclude(kind="inline").order_by(F("sequence").asc(nulls_last=True))
    return list(map(Parked._make, ordered.values_list(*Parked._fields)))


def _by_task(calls: list[Parked]) -> dict[str, list[str]]:
    by_task: dict[str, list[str]] = {}
    for call in calls:
        by_task.setdefault(call.task, []).append(call.id)
    return by_task
