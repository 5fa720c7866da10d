"""The threads that sweep in a worker's main process, where they need no pool slot."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from typing import Any, TypeVar

from django.db import connections

from maintenance.celery.internals import revoked_ids
from maintenance.celery.pool import PoolProcesses
from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.records import Reason, StreakEnd
from maintenance.rules.spec import Spec
from maintenance.store import database, outbox, registry, sweeping

from . import periodic

T = TypeVar("T")
logger = logging.getLogger("maintenance")

_TICK_SECONDS = 0.2
_SWEEP_SECONDS = 1.0
_FORK_WAIT_SECONDS = 2.0
_LEAST_LAG_SECONDS = 0.002


class Sweeper:
    def __init__(self, processes: PoolProcesses, specs: list[Spec], unguarded: set[str]) -> None:
        # Call ids, put here by the consumer's thread, which must not wait for the database.
        self._revoked_wakes, self._unknown, self._unguarded = (deque[str]() for _ in range(3))
        self._held_back = deque[tuple[str, float]]()
        self._processes = processes
        self._deployed: list[Spec] | None = specs
        self._unguarded_tasks = unguarded
        self._revoked: set[str] = set()
        self._sweep_at, self._timer_at, self._lag = 0.0, inf, 0.0
        self._due_steps: dict[str, bool] | None = None
        self._complaint = ""
        self._stop = threading.Event()
        # Periodic steps have their own thread, so that a slow one never delays a lease.
        self._steps = {"sweeper": self._sweep, "periodic": self._run_periodic_steps}
        self._busy = {name: threading.Lock() for name in self._steps}
        self._threads = [
            threading.Thread(
                target=self._loop, args=[name], name=f"maintenance-{name}", daemon=True
            )
            for name in self._steps
        ]

    def wake_was_revoked(self, call_id: str) -> None:
        self._revoked_wakes.append(call_id)

    def wake_had_no_task(self, call_id: str) -> None:
        self._unknown.append(call_id)

    def wake_ran_unguarded(self, call_id: str) -> None:
        self._unguarded.append(call_id)

    def wake_is_held_back(self, call_id: str, seconds: float) -> None:
        if seconds > _SWEEP_SECONDS:  # a shorter wait is not worth a decision
            self._held_back.append((call_id, time.monotonic() + seconds))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            for thread in self._threads:
                if thread.is_alive():
                    thread.join(5)

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """For forking: a lock that one of these threads holds would stay locked in the child."""
        with ExitStack() as stack:
            for lock in self._busy.values():
                if lock.acquire(timeout=_FORK_WAIT_SECONDS):
                    stack.callback(lock.release)
            if database.django_connection().vendor == "sqlite":
                database.main.close()  # an open SQLite file must not cross a fork
            yield

    def _loop(self, name: str) -> None:
        database.bypass_pools_in_this_thread()
        while not self._stop.is_set():
            with self._busy[name]:
                self._attempt(self._steps[name])
            until_sweep = self._sweep_at - time.monotonic() if name == "sweeper" else inf
            self._stop.wait(min(_TICK_SECONDS, until_sweep))
        if name == "sweeper":  # revokes die with the worker's memory
            self._attempt(self._follow_the_worker)

    def _attempt(self, step: Callable[[], Any]) -> None:
        try:
            step()
        except StoreUnavailableError as error:
            if self._complaint != str(error):
                self._complaint = str(error)
                logger.warning("Cannot sweep leases: %s", error)
            self._stop.wait(_SWEEP_SECONDS / 2)
        except Exception:
            logger.exception("Sweeping leases failed.")
            self._stop.wait(_SWEEP_SECONDS / 2)
        finally:
            connections.close_all()  # status and result backends open them, and nothing else would

    def _sweep(self) -> None:
        self._follow_the_worker()
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            if self._deployed is not None:
                registry.register(self._deployed)
                guarded = [spec.name for spec in self._deployed]
                registry.register_unguarded(self._unguarded_tasks, guarded)
                sweeping.apply_deploy(self._deployed)
                self._deployed = None
            due = sweeping.sweep_calls()
            self._due_steps, self._complaint = due.steps, ""
            self._await_next_timer(due)

    def _await_next_timer(self, due: sweeping.Due) -> None:
        """One sweeper serves timers on the dot, as rates need. Those that it beats fall back."""
        beaten = self._timer_at <= time.monotonic() and not due.served
        self._lag = min(2 * self._lag + _LEAST_LAG_SECONDS, _SWEEP_SECONDS) if beaten else 0
        self._timer_at = time.monotonic() + due.next_in
        self._sweep_at = min(self._sweep_at, self._timer_at + self._lag)

    def _follow_the_worker(self) -> None:
        if dead := self._processes.dead_children():
            sweeping.end_dead_holds(self._processes.id, dead)
            self._processes.forget(dead)

        if (revoked := revoked_ids()) != self._revoked:
            current = set(revoked)
            sweeping.cancel_revoked({str(task_id) for task_id in current - self._revoked})
            self._revoked = current
        _drain(self._revoked_wakes, lambda ids: sweeping.cancel(ids, StreakEnd.REVOKED))
        _drain(self._unknown, lambda ids: outbox.postpone(ids, Reason.UNKNOWN_TASK))
        _drain(self._unguarded, outbox.leave_to_broker)
        _drain(self._held_back, _give_up_grants)

    def _run_periodic_steps(self) -> None:
        known, self._due_steps = self._due_steps, None
        if known is not None:
            periodic.run_due(known)


def _give_up_grants(wakes: list[tuple[str, float]]) -> None:
    sweeping.lapse_early({call_id: due - time.monotonic() for call_id, due in wakes})


def _drain(inbox: deque[T], handle: Callable[[list[T]], object]) -> None:
    """What cannot be handled now stays for the next try."""
    if items := list(inbox)[: sweeping.BATCH]:
        handle(items)
        for _ in items:
            inbox.popleft()
