"""Joins the app to Celery's workers and beat, so that a project has nothing to wire up."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from celery import bootsteps, signals
from celery.utils.dispatch import Signal

from maintenance.celery import apps as celery_apps
from maintenance.celery import pool
from maintenance.celery.discovery import guarded_in
from maintenance.celery.incoming import SCHEDULE_HEADER, TICK_HEADER, leave_receipt
from maintenance.celery.messages import WAKE_HEADER
from maintenance.celery.task import LeasedTask
from maintenance.conf import config
from maintenance.store import database

from .threads import Sweeper


class Leases(bootsteps.StartStopStep):
    """A worker's part: checks its tasks' options at start-up, then sweeps."""

    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        tasks = guarded_in(worker.app)
        specs = [task._guard()[0].spec for task in tasks]
        for task in tasks:
            # Celery would store STARTED before the gate, even over a duplicate's final state.
            task._reports_start = task._reports_start or bool(task.track_started)
            task.track_started = False
        self._processes = pool.current = pool.PoolProcesses()
        self._sweeper = Sweeper(self._processes, specs)
        self._forking = ExitStack()
        database.main.keep_open = True
        self._receivers: dict[Signal, Callable[..., None]] = {
            signals.task_revoked: self._on_revoked,
            signals.task_unknown: self._on_unknown,
            signals.task_received: self._on_received,
            signals.worker_shutting_down: self._on_shutting_down,
            signals.worker_shutdown: self._on_shutdown,
        }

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

    def _on_revoked(self, sender: object, request: Any, **_: Any) -> None:
        # A revoke by stamp shows only here, when the wake is discarded.
        if isinstance(sender, LeasedTask) and config().sweep:
            self._sweeper.discarded.append(request.id)

    def _on_unknown(self, message: Any, **_: Any) -> None:
        self._sweeper.unknown.extend(_woken_calls(message))

    def _on_received(self, request: Any, **_: Any) -> None:
        if not isinstance(request.task, LeasedTask):
            self._sweeper.unguarded.extend(_woken_calls(request.message))


def _woken_calls(message: Any) -> list[str]:
    stamp = (message.headers or {}).get(WAKE_HEADER)
    return [str(stamp).partition("@")[0]] if stamp and config().sweep else []


def connect() -> None:
    signals.worker_init.connect(_add_step)
    signals.worker_process_init.connect(_keep_connection)
    signals.task_received.connect(_on_received)
    signals.beat_init.connect(_mark_ticks)


def _add_step(sender: Any, **_: Any) -> None:
    sender.app.steps["worker"].add(Leases)


def _keep_connection(**_: Any) -> None:
    database.main.keep_open = True


def _on_received(request: Any, **_: Any) -> None:
    if isinstance(request.task, LeasedTask):
        leave_receipt(request)


def _mark_ticks(**_: Any) -> None:
    """Before Celery 5.7, only django-celery-beat marks what beat sends."""
    signals.before_task_publish.connect(_mark_tick)


def _mark_tick(sender: str, headers: dict[str, Any], **_: Any) -> None:
    guarded = any(isinstance(app.tasks.get(sender), LeasedTask) for app in celery_apps.loaded())
    if guarded and WAKE_HEADER not in headers and SCHEDULE_HEADER not in headers:
        headers[TICK_HEADER] = True
