"""The program of `maintenance run` or `pause`, as seen from the command's process."""

import os
import signal
import socket
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple

import psutil
from django.core.management.base import CommandError

from . import supervisor

_SIGNALLED = 128
_CANNOT_START, _NOT_FOUND = 126, 127


class Exit(NamedTuple):
    code: int  # as a shell would give it
    problem: str = ""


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
        """While the program runs, a signal is the program's. Before and after, it ends `run`."""
        previous = supervisor.catch_signals(self._on_signal)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, env: Mapping[str, str]) -> Exit:
        """Run it to its end. If an exception cuts that short, stop it and its children first."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile() as reports:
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
                return self._await_exit(reports)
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
                elif event == supervisor.EXITED:
                    return Exit(int(number) if int(number) >= 0 else _SIGNALLED - int(number))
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


def _typed_at_terminal(number: int) -> bool:
    """Then the program has had it too, and many take a second Ctrl-C to mean "no cleaning up"."""
    if number in (signal.SIGINT, signal.SIGQUIT):
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
