"""Joins the app to Celery's senders, workers and beat, so that a project has nothing to wire up."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, Protocol

from celery import bootsteps, current_task, signals
from celery.utils.dispatch import Signal

from maintenance.conf import config
from maintenance.rules.spec import Spec
from maintenance.runtime.hold import active, chain
from maintenance.store import database

from . import apps, companions, internals, messages, pool
from .consuming import Companions
from .discovery import guarded_in
from .guard import guard_of
from .incoming import SCHEDULE_HEADER, TICK_HEADER, hide_companion, pass_on_message, woken_call
from .task import LeasedTask, is_guarded


class Sweeper(Protocol):
    """The background work of a worker's main process. Wakes are reported by call id."""

    def __init__(
        self, processes: pool.PoolProcesses, specs: list[Spec], unguarded: set[str]
    ) -> None: ...
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def at_rest(self) -> AbstractContextManager[None]: ...
    def wake_was_revoked(self, call_id: str) -> None: ...
    def wake_had_no_task(self, call_id: str) -> None: ...
    def wake_ran_unguarded(self, call_id: str) -> None: ...
    def wake_is_held_back(self, call_id: str, seconds: float) -> None: ...


class Leases(bootsteps.StartStopStep):
    """A worker's part: checks its tasks' options at start-up, then sweeps."""

    requires = ("celery.worker.components:Pool",)
    sweeper_class: ClassVar[type[Sweeper]]

    def create(self, worker: Any) -> None:
        tasks = guarded_in(worker.app)
        self._processes = pool.current = pool.PoolProcesses()
        unguarded = set(worker.app.tasks) - {task.name for task in tasks}
        specs = [guard_of(task).spec for task in tasks]
        self._sweeper = self.sweeper_class(self._processes, specs, unguarded)
        for task in filter(is_guarded, tasks):
            # Celery would store STARTED before the gate, for a call that may only be parked.
            task._reports_start = task._reports_start or bool(task.track_started)
            task.track_started = False
            if config().sweep:
                internals.intercept_discards(task, self._on_discarded)
        internals.let_overtake(worker, _overtakes)
        self._forking = ExitStack()
        database.main.keep_open = True
        self._receivers: dict[Signal, Callable[..., None]] = {
            signals.worker_shutting_down: self._on_shutting_down,
            signals.worker_shutdown: self._on_shutdown,
        }
        if config().sweep:
            self._receivers[signals.task_unknown] = self._on_unknown
            self._receivers[signals.task_received] = self._on_received

    def start(self, parent: Any) -> None:
        for signal, receiver in self._receivers.items():
            signal.connect(receiver)
        if not config().sweep:
            return
        self._sweeper.start()
        if hasattr(os, "register_at_fork"):
            pid, rest = os.getpid(), self._sweeper.at_rest
            os.register_at_fork(
                before=lambda: pid == os.getpid() and self._forking.enter_context(rest()),
                after_in_parent=self._forking.close,
            )

    def close(self, parent: Any) -> None:
        self._processes.begin_stopping()

    def stop(self, parent: Any) -> None:
        """A warm shutdown stops the pool after this step. Sweep on until that is over."""

    def terminate(self, parent: Any) -> None:
        self._on_shutdown()

    def _on_shutting_down(self, **_: Any) -> None:
        # From the signal handler: under the solo pool, close() has to wait for the running task.
        self._processes.begin_stopping()

    def _on_shutdown(self, **_: Any) -> None:
        self._sweeper.stop()
        for signal, receiver in self._receivers.items():
            signal.disconnect(receiver)
        database.main.keep_open = False
        database.main.close()

    def _on_discarded(self, message: Any) -> bool:
        """A revoked call is announced when its row is dropped, and not for each of its wakes."""
        if call_id := woken_call(message):
            self._sweeper.wake_was_revoked(call_id)
        return bool(call_id)

    def _on_unknown(self, message: Any, **_: Any) -> None:
        if call_id := woken_call(message):
            self._sweeper.wake_had_no_task(call_id)

    def _on_received(self, sender: Any, request: Any, **_: Any) -> None:
        if not (call_id := woken_call(request.message)):
            return
        if not is_guarded(request.task):
            self._sweeper.wake_ran_unguarded(call_id)
        elif seconds := internals.wait_for_token(sender, request.name):
            self._sweeper.wake_is_held_back(call_id, seconds)


def connect(sweeper_class: type[Sweeper]) -> None:
    Leases.sweeper_class = sweeper_class
    signals.worker_init.connect(_add_step)
    signals.worker_process_init.connect(_keep_connection)
    signals.task_received.connect(_on_received)
    signals.before_task_publish.connect(_give_id)
    signals.beat_init.connect(_mark_ticks)


def _add_step(sender: Any, **_: Any) -> None:
    sender.app.steps["worker"].add(Leases)
    sender.app.steps["consumer"].add(Companions)


def _keep_connection(**_: Any) -> None:
    database.main.keep_open = True


def _on_received(request: Any, **_: Any) -> None:
    hide_companion(request)
    if is_guarded(request.task):
        pass_on_message(request)


def _overtakes(request: Any) -> bool:
    """A lease stands idle for a wake. A worker without companions keeps to the broker's order."""
    return bool(woken_call(request.message) and companions.accompanied.get(request.task.app))


def _named(task: str) -> list[Any]:
    return [internals.registered_tasks(app).get(task) for app in apps.loaded()]


def _give_id(
    sender: str, body: Any, headers: dict[str, Any], properties: dict[str, Any], **_: Any
) -> None:
    """Only an id of its own tells a new message from the redelivery of one with its task id."""
    # A retry copies these from a wake that has reached a worker where the task is not guarded.
    for name in messages.OUR_HEADERS:
        headers.pop(name, None)
    if any(map(is_guarded, _named(sender))):
        fields = body if isinstance(body, dict) else headers  # Celery's protocol 1, or 2
        properties.setdefault("message_id", messages.new_message_id(_retried(sender, fields)))


def _retried(task: str, fields: dict[str, Any]) -> str:
    """The cursor key of the running call, if the message with these fields is its retry."""
    for hold in chain(active.get()):
        call = hold._call
        if (call.task, call.origin.task_id) == (task, fields.get("id")):
            # Task.replace() keeps the id too, but counts.
            depth = current_task and current_task.request.get("replaced_task_nesting")
            if (fields.get("replaced_task_nesting") or 0) == (depth or 0):
                return call.cursor_key
    return ""


def _mark_ticks(**_: Any) -> None:
    """Before Celery 5.7, only django-celery-beat marks what beat sends."""
    signals.before_task_publish.connect(_mark_tick)


def _mark_tick(sender: str, headers: dict[str, Any], **_: Any) -> None:
    followed = config().watch or any(isinstance(task, LeasedTask) for task in _named(sender))
    if followed and SCHEDULE_HEADER not in headers:
        headers[TICK_HEADER] = True
