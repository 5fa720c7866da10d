"""The program of `maintenance run` or `pause`, as seen from the command's process."""

import os
import select
import signal
import socket
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple

import psutil
from django.core.management.base import CommandError

from . import supervisor

_SIGNALLED = 128
_CANNOT_START, _NOT_FOUND = 126, 127
_WATCH_SECONDS = 1


class Exit(NamedTuple):
    code: int  # as a shell would give it
    problem: str = ""
    wound_down: bool = False  # it ended after it was asked to


def add_program_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "program", nargs=REMAINDER, metavar="-- PROGRAM", help="the program and its arguments"
    )


def program_in(options: Namespace) -> list[str]:
    argv: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if argv and os.name != "posix":
        raise CommandError("Running a program needs POSIX signals. Use maintenance.hold() instead.")
    return argv


class Program:
    def __init__(self, argv: Sequence[str], kill_after: float = 5) -> None:
        self._argv, self._kill_after = argv, kill_after
        self._channel: socket.socket | None = None

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """While the program runs, a signal is the program's. At other times it ends the command."""
        previous = supervisor.catch_signals(self._on_signal)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, env: Mapping[str, str], time_is_up: Callable[[], bool] | None = None) -> Exit:
        """Run it to its end. If an exception cuts that short, stop it and its children first.

        Once `time_is_up` says so, the program gets SIGTERM, and as long as it needs to end.
        """
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                theirs.set_inheritable(True)
                self._channel = ours
                setup = map(str, (theirs.fileno(), os.getpgrp(), self._kill_after))
                watcher = subprocess.Popen(
                    [sys.executable, "-P", supervisor.__file__, *setup, *self._argv],
                    close_fds=False,  # for the likes of `3< file` and `<(command)`
                    env=env,
                    process_group=0,
                )
            try:
                return self._await_exit(_reports(ours, time_is_up))
            finally:
                with suppress(OSError):
                    ours.shutdown(socket.SHUT_WR)
                watcher.wait()
                self._channel = None

    def _await_exit(self, reports: Iterator[str]) -> Exit:
        started: list[psutil.Process] = []
        with suppress(ConnectionResetError):
            for report in reports:
                event, number = report.split()
                if event == supervisor.STARTED:
                    with suppress(psutil.NoSuchProcess):
                        started.append(psutil.Process(int(number)))
                elif event in (supervisor.EXITED, supervisor.WOUND_DOWN):
                    code = int(number) if int(number) >= 0 else _SIGNALLED - int(number)
                    return Exit(code, wound_down=event == supervisor.WOUND_DOWN)
                else:
                    error = OSError(int(number), os.strerror(int(number)))
                    code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_START
                    return Exit(code, f"Cannot run {self._argv[0]!r}: {error.strerror}.")
        for process in started:
            supervisor.stop_descendants(process, self._kill_after, itself=True)
        return Exit(_SIGNALLED + signal.SIGKILL, "The program's supervisor died; it was stopped.")

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._channel is None:
            raise SystemExit(_SIGNALLED + number)
        if not _typed_at_terminal(number):
            with suppress(OSError):  # the program has just ended
                self._channel.send(bytes([number]))


def _reports(channel: socket.socket, time_is_up: Callable[[], bool] | None) -> Iterator[str]:
    # Unbuffered, or select() would miss a report that was read along with the one before.
    with channel.makefile("rb", buffering=0) as lines:
        while True:
            while time_is_up and not select.select([channel], [], [], _WATCH_SECONDS)[0]:
                if time_is_up():
                    time_is_up = None
                    with suppress(OSError):  # the program has just ended
                        channel.send(bytes([supervisor.WIND_DOWN]))
            if not (line := lines.readline()):
                return
            yield line.decode()


def _typed_at_terminal(number: int) -> bool:
    """Then the program has had it too, and many take a second Ctrl-C to mean "no cleaning up"."""
    if number in (signal.SIGINT, signal.SIGQUIT):
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
