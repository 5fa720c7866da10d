"""A small process between `maintenance run` and its program, there to outlive a SIGKILL of `run`.

    supervisor.py CHANNEL GROUP KILL_AFTER PROGRAM [ARGUMENT ...]

Each byte from the socket CHANNEL is a signal for the program, and the end of the stream, however it
comes about, stops the program. The byte WIND_DOWN asks it to end, and sets no time limit. The
supervisor has a process group of its own, but puts the program in GROUP, that of `run`, so that the
terminal and pipelines work as they would without either.

It is run as a script, and imports nothing of the package, which would load Django and Celery.
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from types import FrameType
from typing import Any

import psutil

STARTED, EXITED, WOUND_DOWN, FAILED = "started", "exited", "wound-down", "failed"
WIND_DOWN = 0
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02


def catch_signals(handler: Callable[[int, FrameType | None], object]) -> dict[int, Any]:
    """Returns the former handlers. What is ignored, as under nohup, stays so for the program."""
    numbers = [signal.Signals[name] for name in _PASSED_ON]
    return {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}


def stop_descendants(
    root: psutil.Process,
    kill_after: float,
    *,
    itself: bool = False,
    give_up: Callable[[], bool] = lambda: False,
) -> None:
    """SIGTERM, then SIGKILL for those that outlast `kill_after`. Returns when all have ended."""
    kill_at = time.monotonic() + kill_after
    known = {root} if itself else set()
    asked = False
    while not give_up():
        # Remembered from round to round, because an orphan may drop out of the tree.
        with suppress(psutil.NoSuchProcess):
            known.update(root.children(recursive=True))
        if not (known := set(filter(_is_alive, known))):
            return
        for process in known:
            # One that is not ours to signal, as under sudo, is waited for.
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if time.monotonic() >= kill_at:
                    process.kill()
                elif not asked:  # those started later are probably part of the cleaning up
                    process.terminate()
                    process.resume()
        asked = True
        time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _supervise(channel: socket.socket, group: int, kill_after: float, argv: list[str]) -> None:
    def report(event: str, number: int) -> None:
        with suppress(OSError):  # `run` is gone, as the next read will show
            channel.sendall(f"{event} {number}\n".encode())

    channel.set_inheritable(False)
    # A service manager signals every process. This one has to see the program out.
    catch_signals(lambda *_: None)
    if sys.platform == "linux":
        # Orphans become ours instead of init's, so even a daemon can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(argv, close_fds=False, process_group=group)
    except OSError as error:
        report(FAILED, error.errno or 0)
        return
    report(STARTED, program.pid)
    code, received = _relay(channel, program.pid)
    signal.set_wakeup_fd(-1)  # The relay has closed that socket, and children have yet to end.
    itself, ending = psutil.Process(), _asks_to_end(received)
    if code is not None and WIND_DOWN in received and not ending:
        # Its children get all the time they need, unless `run` leaves or is told to end.
        stop_descendants(itself, inf, give_up=lambda: _run_is_ending(channel))
    # A program that ends of its own accord may mean to leave a server running.
    if code is None or code < 0 or ending or WIND_DOWN in received:
        stop_descendants(itself, kill_after)
    if code is not None:
        report(WOUND_DOWN if WIND_DOWN in received else EXITED, code)


def _relay(channel: socket.socket, pid: int) -> tuple[int | None, set[int]]:
    """The program's exit code, or None if `run` left first; and the bytes that `run` has sent."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    received: set[int] = set()
    while True:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == pid:
                return os.waitstatus_to_exitcode(child[1]), received
        ready, _, _ = select.select([channel, woken], [], [])
        if woken in ready:
            woken.recv(256)
        if channel in ready:
            if not (numbers := _receive(channel)):
                return None, received
            received.update(numbers)
            for number in numbers:
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGTERM if number == WIND_DOWN else number)


def _receive(channel: socket.socket) -> bytes:
    with suppress(ConnectionResetError):
        return channel.recv(256)
    return b""


def _asks_to_end(numbers: Iterable[int]) -> bool:
    return any(number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM) for number in numbers)


def _run_is_ending(channel: socket.socket) -> bool:
    if not select.select([channel], [], [], 0)[0]:
        return False
    numbers = _receive(channel)
    return not numbers or _asks_to_end(numbers)


if __name__ == "__main__":
    _, _channel, _group, _kill_after, *_argv = sys.argv
    _supervise(socket.socket(fileno=int(_channel)), int(_group), float(_kill_after), _argv)
