"""What a worker's main process and its pool processes know of each other.

Everything is made before the pool forks. A pool that spawns its processes inherits none of it:
their leases then expire instead of being freed, and they do not step aside at a shutdown.
"""

import mmap
import os
import secrets
import struct
from contextlib import suppress
from typing import Any

import psutil

from maintenance.rules.arrivals import Process
from maintenance.rules.limits import storable

_PID = struct.Struct("i")


class PoolProcesses:
    def __init__(self) -> None:
        self.id = secrets.token_hex(16)
        self._stopping = mmap.mmap(-1, 1)
        self._registered = os.getpid()
        self._inbox, self._outbox = os.pipe()
        self._children: dict[int, psutil.Process] = {}
        self._dead: set[int] = set()
        if os.name == "posix":
            os.set_blocking(self._inbox, False)
            os.set_blocking(self._outbox, False)

    def register(self) -> None:
        if self._registered != os.getpid():
            self._registered = os.getpid()
            with suppress(BlockingIOError):  # nobody reads it where SWEEP is off
                os.write(self._outbox, _PID.pack(self._registered))

    def begin_stopping(self) -> None:
        self._stopping[0] = 1

    def is_stopping(self) -> bool:
        return bool(self._stopping[0])

    def dead_children(self) -> set[int]:
        """Pool processes that may have held a lease and are certainly gone.

        Celery's own signals will not do: some come while the process lives, others seconds late.
        """
        for pid in self._newly_registered():
            self._dead.discard(pid)
            try:
                self._children[pid] = psutil.Process(pid)
            except psutil.NoSuchProcess:
                self._dead.add(pid)
        for pid, process in list(self._children.items()):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            del self._children[pid]
            self._dead.add(pid)
        return set(self._dead)

    def forget(self, pids: set[int]) -> None:
        self._dead -= pids

    def _newly_registered(self) -> list[int]:
        if os.name == "posix":
            with suppress(BlockingIOError):
                return [pid for (pid,) in _PID.iter_unpack(os.read(self._inbox, 1024 * _PID.size))]
        return []


#: The worker that this process belongs to, if any.
current: PoolProcesses | None = None


def register() -> str:
    """Have the worker notice if this process dies. Returns the worker's id, if there is one."""
    if current is None:
        return ""
    current.register()
    return current.id


def process_of(request: Any) -> Process:
    """This process, as it runs the call with that request."""
    return Process(storable(request.hostname or ""), os.getpid(), register())


def is_stopping() -> bool:
    return current is not None and current.is_stopping()
