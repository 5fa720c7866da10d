"""Threads for code that may hang, such as a mail server's client or a signal receiver."""

import os
import threading
import time
from collections.abc import Callable

from django.db import connections

from maintenance.store.database import bypass_pools_in_this_thread

#: A fork waits for a background call until that call has run for this long.
_FORK_WAIT_SECONDS = 2.0

_running: set["BackgroundCall"] = set()


class BackgroundCall:
    """Runs `work` in a daemon thread, so that a hung mail server cannot stall the sweeper."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._started_at = time.monotonic()
        self._done = threading.Event()
        _running.add(self)
        try:
            threading.Thread(target=self._run, name="maintenance-alerts", daemon=True).start()
        except RuntimeError:
            _running.discard(self)
            raise

    @property
    def done(self) -> bool:
        return self._done.is_set()

    @property
    def age(self) -> float:
        return time.monotonic() - self._started_at

    def wait(self, until_age: float) -> None:
        self._done.wait(max(0, until_age - self.age))

    def _run(self) -> None:
        try:
            bypass_pools_in_this_thread()
            self._work()
        finally:
            try:
                connections.close_all()
            finally:
                _running.discard(self)
                self._done.set()


def wait_for_all(seconds: float) -> None:
    stop_at = time.monotonic() + seconds
    while _running and time.monotonic() < stop_at:
        time.sleep(0.01)


def _wait_for_recent_calls() -> None:
    """Delay a fork, because a lock that a background call holds would stay locked in the child.

    A call that has run for long is waiting on a socket, so it is unlikely to hold one.
    """
    for call in list(_running):
        call.wait(_FORK_WAIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_recent_calls, after_in_child=_running.clear)
