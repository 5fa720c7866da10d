"""Sends a guarded task at an operator's request. The call queues for its lease like any other."""

import inspect
import threading
from typing import Any, NamedTuple
from uuid import uuid4

from django.utils.crypto import salted_hmac

from maintenance.beat import periodic_tasks
from maintenance.celery.discovery import guarded_tasks
from maintenance.celery.task import LeasedTask
from maintenance.exceptions import OperationError
from maintenance.rules.records import Scope
from maintenance.store import operations
from maintenance.store.auditing import Operator

from . import patience

#: What a worker logs in place of the arguments.
_UNLOGGED_ARGUMENTS: dict[str, Any] = {"argsrepr": "(...)", "kwargsrepr": "{...}"}


class Sent(NamedTuple):
    call_id: str
    doubt: str  # why the broker may not have it


def schedules_digest(name: str) -> str:
    """Changes with what the task's schedules send. It is keyed, as it covers their arguments."""
    return salted_hmac(
        __name__, ascii(periodic_tasks.calls_of(name)), algorithm="sha256"
    ).hexdigest()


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


def run_now(name: str, by: Operator, schedule_id: int | None = None) -> Sent:
    """Send the task, as the given `PeriodicTask` would but not as a tick."""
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

    # Read after the call, so that an edit in between fails the premise.
    call_id, schedules = str(uuid4()), schedules_digest(name)
    # Taken once: by the sender when it has a connection, or by the operator on giving up.
    turn = threading.Lock()
    failures: list[str] = []

    # Errors are named by class alone: their text may hold the broker's password or an argument.
    def send() -> None:
        with task.app.connection_for_write() as connection:
            try:
                connection.ensure_connection(max_retries=0)
            except Exception as error:
                raise OperationError(
                    f"The broker cannot be reached ({type(error).__name__}). Nothing was sent."
                ) from None
            if not turn.acquire(blocking=False):
                return
            # The record comes first, so that no call is ever sent without one.
            operations.record_run(name, by, f"call {call_id}{origin}", schedules)
            try:
                task.apply_async(
                    tuple(args),
                    kwargs,
                    task_id=call_id,
                    retry=False,
                    **{**options, **_UNLOGGED_ARGUMENTS, "connection": connection},
                )
            except Exception as error:
                failures.append(f"failed with {type(error).__name__}")
                detail = f"sending call {call_id} {failures[0]}"
                operations.record(by._replace(confirmation=None), "run", Scope.TASK, name, detail)

    if patience.ends_in_time(send):
        return Sent(call_id, f"sending it {failures[0]}" if failures else "")
    if turn.acquire(blocking=False):
        raise OperationError("The broker does not answer. Nothing was sent.")
    return Sent(call_id, "the broker has not confirmed it")
