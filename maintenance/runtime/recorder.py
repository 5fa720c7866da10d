"""The thread that writes for watched runs, so that no trouble in the database becomes theirs."""

import atexit
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import Any, NamedTuple

from maintenance.exceptions import StoreUnavailableError
from maintenance.store import database

from .native import original, start_thread, under_gevent

logger = logging.getLogger("maintenance")

#: Once a write is this late, nobody waits for it or for any behind it.
PATIENCE_SECONDS = 0.5
_EXIT_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 2.0
_MOST_WRITES = 10_000


class _Write(NamedTuple):
    work: Callable[[], object]
    asked_at: float
    unfinished: Any  # a lock that is released once the write is done


class _Recorder:
    def __init__(self) -> None:
        self.writes = deque[_Write]()
        self._lock = original("_thread", "allocate_lock")()
        self._news = original("queue", "SimpleQueue")()
        self._running = False
        self._complaint = ""

    def add(self, work: Callable[[], object]) -> None:
        write = _Write(work, time.monotonic(), original("_thread", "allocate_lock")())
        write.unfinished.acquire()
        with self._lock:
            self.writes.append(write)
            if self._running:
                self._news.put(None)
                return
            with suppress(RuntimeError):  # no thread is to be had now; the next write tries again
                start_thread(self._loop, "maintenance-recorder")
                self._running = True

    def wait(self, seconds: float, *, from_now: bool = False) -> None:
        """For every write so far, until the oldest has taken that long."""
        with suppress(IndexError):
            oldest, latest = self.writes[0], self.writes[-1]
            left = seconds if from_now else oldest.asked_at + seconds - time.monotonic()
            if left > 0 and latest.unfinished.acquire(timeout=left):
                latest.unfinished.release()

    def complain(self, cause: str) -> None:
        if cause and cause != self._complaint:
            logger.warning("Cannot record watched runs: %s", cause)
        self._complaint = cause

    def _loop(self) -> None:
        while True:
            while self.writes:
                self._write_next()
            try:
                self._news.get(timeout=_IDLE_SECONDS)
            except Empty:
                database.watching.close()
                with self._lock:
                    if not self.writes:
                        self._running = False
                        return

    def _write_next(self) -> None:
        database.watching.keep_open = database.main.keep_open
        try:
            self.writes[0].work()
            self.complain("")
        except StoreUnavailableError as error:
            self.complain(str(error))
            original("time", "sleep")(_RETRY_SECONDS)
            return
        except Exception as error:
            self.complain(repr(error))
        self.writes.popleft().unfinished.release()


def add(work: Callable[[], object]) -> None:
    """`work` is done in its turn, and again until the database is there for it."""
    if not database.in_test_transaction():
        _current().add(work)
        return
    try:  # another thread could not see the test's data
        work()
    except Exception as error:
        _current().complain(repr(error))


def has_room(share: float = 1) -> bool:
    return len(_current().writes) < share * _MOST_WRITES


def wait() -> None:
    """Give the writes so far a moment."""
    # Waiting would stop every greenlet. On SQLite, the caller's transaction blocks the write.
    if not (under_gevent() or database.open_transaction()):
        _current().wait(PATIENCE_SECONDS)


@atexit.register
def finish(**_: object) -> None:
    """Before the process ends."""
    _current().wait(_EXIT_SECONDS, from_now=True)


_recorders: dict[int, _Recorder] = {}


def _current() -> _Recorder:
    """A forked process has neither its parent's thread nor its runs."""
    pid = os.getpid()
    return _recorders.get(pid) or _recorders.setdefault(pid, _Recorder())
