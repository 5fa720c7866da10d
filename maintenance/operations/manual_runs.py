"""Sends a guarded task at an operator's request. The call queues for its lease like any other."""

import inspect
import json
from typing import Any, NamedTuple

from celery import uuid

from maintenance.beat import periodic_tasks
from maintenance.celery.discovery import guarded_tasks
from maintenance.celery.incoming import SCHEDULE_HEADER, TICK_HEADER
from maintenance.celery.task import LeasedTask
from maintenance.exceptions import OperationError
from maintenance.rules.records import Scope
from maintenance.store import operations
from maintenance.store.operations import Operator

_ROUTING = ("queue", "exchange", "routing_key", "priority")
#: What a worker logs in place of the arguments.
_UNLOGGED_ARGUMENTS: dict[str, Any] = {"argsrepr": "(...)", "kwargsrepr": "{...}"}


class _Order(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    origin: str = ""


def sendable(name: str) -> LeasedTask:
    task = guarded_tasks().get(name)
    if task is None:
        raise OperationError(f"{name!r} is not a Celery task that this process can import.")
    if task.app.conf.task_always_eager:
        raise OperationError("task_always_eager is set, so there is no worker to send it to.")
    return task


def takes(task: LeasedTask, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(task.run).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def run_now(name: str, by: Operator, schedule_id: int | None = None) -> str:
    """Send the task, as the given `PeriodicTask` would but not as a tick. Returns the call's id."""
    task = sendable(name)
    order = _Order([], {}, {}) if schedule_id is None else _order_of(name, schedule_id)
    if not takes(task, *order.args, **order.kwargs):
        raise OperationError(
            "The arguments of that schedule do not fit the task."
            if order.origin
            else "The task needs arguments. Choose a schedule to take them from."
        )

    call_id = uuid()
    # Errors are named by class alone: their text may hold the broker's password or an argument.
    with task.app.connection_for_write() as connection:
        try:
            connection.ensure_connection(max_retries=0)
        except Exception as error:
            raise OperationError(
                f"The broker cannot be reached ({type(error).__name__}). Nothing was sent."
            ) from None
        # The record comes first, so that no call is ever sent without one.
        operations.record(by, "run", Scope.TASK, name, f"call {call_id}{order.origin}")
        try:
            task.apply_async(
                tuple(order.args),
                order.kwargs,
                task_id=call_id,
                retry=False,
                **{**order.options, **_UNLOGGED_ARGUMENTS, "connection": connection},
            )
        except Exception as error:
            failure = f"failed with {type(error).__name__}"
            operations.record(by, "run", Scope.TASK, name, f"sending call {call_id} {failure}")
            raise OperationError(f"Sending the call {failure}.") from None
    return call_id


def _order_of(task: str, schedule_id: int) -> _Order:
    schedule = periodic_tasks.everything().filter(pk=schedule_id).first()
    if schedule is None or schedule.task != task:
        raise OperationError("That schedule no longer sends this task.")
    try:
        args = list(json.loads(schedule.args or "[]"))
        kwargs = dict(json.loads(schedule.kwargs or "{}"))
        headers = dict(json.loads(schedule.headers or "{}"))
    except (TypeError, ValueError):
        raise OperationError("The arguments or headers of that schedule cannot be read.") from None
    for header in (SCHEDULE_HEADER, TICK_HEADER):
        headers.pop(header, None)
    routing = {key: getattr(schedule, key) for key in _ROUTING}
    options = {key: value for key, value in routing.items() if value not in (None, "")}
    return _Order(args, kwargs, {**options, "headers": headers}, f", as {schedule.name}")
