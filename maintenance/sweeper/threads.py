"""The threads that sweep in a worker's main process, where they need no pool slot."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from celery.worker import state as worker_state
from django.db import connections

from maintenance.celery.pool import PoolProcesses
from maintenance.celery.publisher import follow_up
from maintenance.celery.sweeping import cancel_revoked, sweep_calls
from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.records import Reason
from maintenance.rules.spec import Spec
from maintenance.store import database, registry, sweeping

from . import periodic

logger = logging.getLogger("maintenance")

_TICK_SECONDS = 0.2
_SWEEP_SECONDS = 1.0
_FORK_WAIT_SECONDS = 2.0


class Sweeper:
    def __init__(self, processes: PoolProcesses, specs: list[Spec]) -> None:
        #: From the consumer: Celery ids that it discarded as revoked.
        self.discarded: deque[str] = deque()
        #: And woken calls, by id, whose task this worker lacks, or runs without a guard.
        self.unknown: deque[str] = deque()
        self.unguarded: deque[str] = deque()
        self._processes = processes
        self._unregistered = specs
        self._revoked: set[str] = set()
        self._sweep_at = 0.0
        self._due_steps: dict[str, bool] | None = None
        self._complaint = ""
        self._stop = threading.Event()
        # Chores have their own thread, so that a slow one never delays a lease.
        self._steps = {"sweeper": self._tend_leases, "chores": self._run_periodic_steps}
        self._busy = {name: threading.Lock() for name in self._steps}
        self._threads = [
            threading.Thread(
                target=self._loop, args=[name], name=f"maintenance-{name}", daemon=True
            )
            for name in self._steps
        ]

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
            self._stop.wait(_TICK_SECONDS)
        if name == "sweeper":  # revokes die with the worker's memory
            self._attempt(self._mind_the_worker)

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

    def _tend_leases(self) -> None:
        self._mind_the_worker()
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS - _TICK_SECONDS / 2
            if self._unregistered:
                registry.register(self._unregistered)
                self._unregistered = []
            self._due_steps = sweep_calls().chores
            self._complaint = ""

    def _mind_the_worker(self) -> None:
        if dead := self._processes.dead_children():
            follow_up(sweeping.end_dead_holds(self._processes.id, dead))
            self._processes.forget(dead)

        revoked = worker_state.revoked._data.keys()  # type: ignore[attr-defined]
        if revoked != self._revoked:
            current = set(revoked)
            cancel_revoked({str(task_id) for task_id in current - self._revoked})
            self._revoked = current
        _drain(self.discarded, cancel_revoked)
        _drain(self.unknown, lambda ids: follow_up(sweeping.postpone(ids, Reason.UNKNOWN_TASK)))
        _drain(self.unguarded, lambda ids: follow_up(sweeping.hand_over(ids)))

    def _run_periodic_steps(self) -> None:
        known, self._due_steps = self._due_steps, None
        if known is not None:
            periodic.run_due(known)


def _drain(inbox: deque[str], handle: Callable[[list[str]], object]) -> None:
    """What cannot be handled now stays for the next try."""
    if items := list(inbox)[: sweeping.BATCH]:
        handle(items)
        for _ in items:
            inbox.popleft()
