"""Sends a guarded task at an operator's request. The call queues for its lease like any other."""

import inspect
from typing import Any
from uuid import uuid4

from maintenance.beat import periodic_tasks
from maintenance.celery.discovery import guarded_tasks
from maintenance.celery.task import LeasedTask
from maintenance.exceptions import OperationError
from maintenance.rules.records import Scope
from maintenance.store import operations
from maintenance.store.operations import Operator

#: What a worker logs in place of the arguments.
_UNLOGGED_ARGUMENTS: dict[str, Any] = {"argsrepr": "(...)", "kwargsrepr": "{...}"}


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
    schedule, args, kwargs, options = (
        ("", [], {}, {}) if schedule_id is None else periodic_tasks.call_of(name, schedule_id)
    )
    origin = f", as {schedule}" if schedule else ""
    if not takes(task, *args, **kwargs):
        raise OperationError(
            "The arguments of that schedule do not fit the task."
            if origin
            else "The task needs arguments. Choose a schedule to take them from."
        )

    call_id = str(uuid4())
    # Errors are named by class alone: their text may hold the broker's password or an argument.
    with task.app.connection_for_write() as connection:
        try:
            connection.ensure_connection(max_retries=0)
        except Exception as error:
            raise OperationError(
                f"The broker cannot be reached ({type(error).__name__}). Nothing was sent."
            ) from None
        # The record comes first, so that no call is ever sent without one.
        operations.record(by, "run", Scope.TASK, name, f"call {call_id}{origin}")
        try:
            task.apply_async(
                tuple(args),
                kwargs,
                task_id=call_id,
                retry=False,
                **{**options, **_UNLOGGED_ARGUMENTS, "connection": connection},
            )
        except Exception as error:
            failure = f"failed with {type(error).__name__}"
            operations.record(by, "run", Scope.TASK, name, f"sending call {call_id} {failure}")
            raise OperationError(f"Sending the call {failure}.") from None
    return call_id
