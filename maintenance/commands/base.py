"""What every subcommand has: its output streams, and one way to fail."""

import getpass
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NoReturn

from django.core.management.base import BaseCommand, CommandError
from tabulate import tabulate

from maintenance.exceptions import StoreUnavailableError
from maintenance.operations import actions, broker_timeouts
from maintenance.status.current import Status, read_status
from maintenance.store.auditing import Operator
from maintenance.wording import plural, printable

#: EX_TEMPFAIL of sysexits.h: the wait ran out, and a later attempt may succeed.
GAVE_UP = 75
INTERRUPTED = 130
_USAGE_ERROR = 2


class Subcommand:
    """The first line of a subclass's docstring is its summary, and the whole is its help."""

    name: ClassVar[str]
    #: The exit code when the subcommand cannot do its job.
    failure_code: ClassVar[int] = 1

    def __init__(self, command: BaseCommand) -> None:
        self.command = command

    def add_arguments(self, parser: ArgumentParser) -> None:
        """Override this to add the subcommand's own arguments."""

    def handle(self, options: Namespace) -> int | None:
        """Do the job, and return the exit code if it is not 0."""
        raise NotImplementedError

    def fail(self, message: str) -> NoReturn:
        raise CommandError(printable(message), returncode=self.failure_code)

    def reject_usage(self, parser: ArgumentParser, message: str) -> NoReturn:
        parser.print_usage(sys.stderr)
        parser.exit(_USAGE_ERROR, f"{parser.prog}: error: {printable(message)}\n")

    @contextmanager
    def acting(self) -> Iterator[None]:
        """For a change that may wake or revoke calls, so that a silent broker cannot hold it up."""
        with broker_timeouts.commit_then_send() as sending:
            yield
        if sending.late:
            self.remark(broker_timeouts.UNANSWERED)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.command.stdout.write(printable(line))
        self.command.stdout.flush()

    def remark(self, line: str) -> None:
        """Write to standard error, so that standard output is left to data or to a program."""
        self.command.stderr.write(printable(line), style_func=str)
        self.command.stderr.flush()

    def table(
        self, headers: Sequence[str], rows: Iterable[Sequence[object]], limit: int | None = None
    ) -> None:
        every = list(rows)
        cells = [
            ["-" if cell in (None, "") else printable(cell) for cell in row]
            for row in every[:limit]
        ]
        # Without disable_numparse, a task called "1e3" would be shown as 1000.
        self.command.stdout.write(tabulate(cells, headers, "plain", disable_numparse=True))
        if hidden := len(every) - len(cells):
            self.say(f"... and {plural(hidden, 'more row')}; --format json has them all.")


def readable_status() -> Status:
    status = read_status()
    if status.error:
        raise StoreUnavailableError(status.error)
    return status


def add_operator_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--reason", default="", metavar="TEXT", help="why, for the record")
    parser.add_argument("--actor", metavar="NAME", help="who, for the record (default: user@host)")


def operator_from(options: Namespace) -> Operator:
    actor = (options.actor or "").strip() or f"{_user()}@{socket.gethostname()}"
    return actions.operator(actor, options.reason)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"uid {os.getuid()}"
