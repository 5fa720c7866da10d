"""Sends a guarded task at an operator's request. The call queues for its lease like any other."""

import inspect
from contextlib import closing
from typing import Any, NamedTuple
from uuid import uuid4

from django.utils.crypto import salted_hmac

from maintenance.beat import periodic_tasks
from maintenance.celery.discovery import followed_tasks
from maintenance.exceptions import OperationError
from maintenance.rules.records import Scope
from maintenance.store import operations
from maintenance.store.auditing import Operator

from .broker_timeouts import SilentBrokerError, TimeLimitedProducer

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


def sendable(name: str) -> Any:
    task = followed_tasks().get(name)
    if task is None:
        raise OperationError(f"{name!r} is not a Celery task that this process can import.")
    if task.app.conf.task_always_eager:
        raise OperationError("task_always_eager is set, so there is no worker to send it to.")
    return task


def takes(task: Any, /, *args: Any, **kwargs: Any) -> bool:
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
    # Errors are named by class alone: their text may hold the broker's password or an argument.
    with closing(TimeLimitedProducer(task.app.connection_for_write())) as producer:
        try:
            producer.connect()
        except SilentBrokerError:
            raise OperationError("The broker does not answer. Nothing was sent.") from None
        except Exception as error:
            raise OperationError(
                f"The broker cannot be reached ({type(error).__name__}). Nothing was sent."
            ) from None
        # The record comes first, so that no call is ever sent without one.
        operations.record_run(name, by, f"call {call_id}{origin}", schedules)
        try:
            # Headers that are passed replace the route's, so those have to be passed too.
            router: Any = task.app.amqp.router
            route = router.route(dict(options), name, args, kwargs, task)
            # The option keeps this process from subscribing to a result backend that may be silent.
            # The header, which is what a worker goes by, stays the task's own.
            headers = {"ignore_result": task.ignore_result, **route.get("headers", {})}
            options |= {**_UNLOGGED_ARGUMENTS, "ignore_result": True, "headers": headers}
            task.apply_async(
                tuple(args), kwargs, task_id=call_id, retry=False, producer=producer, **options
            )
        except SilentBrokerError:
            return Sent(call_id, "the broker has not confirmed it")
        except Exception as error:
            failure = f"failed with {type(error).__name__}"
            detail = f"sending call {call_id} {failure}"
            operations.record(by._replace(confirmation=None), "run", Scope.TASK, name, detail)
            return Sent(call_id, f"sending it {failure}")
    return Sent(call_id, "")
