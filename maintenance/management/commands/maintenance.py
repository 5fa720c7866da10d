"""Parses the command line, and turns whatever goes wrong into one sentence and an exit code."""

import inspect
import os
import sys
import traceback
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from functools import partial
from typing import Any, NoReturn

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from maintenance.commands.base import INTERRUPTED, Subcommand
from maintenance.commands.cancel import Cancel
from maintenance.commands.check import Check
from maintenance.commands.forecast import ShowForecast
from maintenance.commands.forget import Forget
from maintenance.commands.parked import ShowParked
from maintenance.commands.pausing import PauseWork, ResumeWork
from maintenance.commands.release import Release
from maintenance.commands.report import ShowReport
from maintenance.commands.requeue import Requeue
from maintenance.commands.restored import RestoredCalls
from maintenance.commands.run import Run
from maintenance.commands.status import ShowStatus
from maintenance.commands.sweep import Sweep
from maintenance.commands.why import Why
from maintenance.exceptions import OperationError, StoreUnavailableError
from maintenance.values import first_line

_SUBCOMMANDS = {
    subcommand.name: subcommand
    for subcommand in (
        ShowStatus, Why, Check, ShowReport, ShowForecast, ShowParked, PauseWork, ResumeWork, Cancel,
        Release, Forget, Requeue, RestoredCalls, Sweep, Run,
    )
}  # fmt: skip
_BROKEN_PIPE = 141


class Command(BaseCommand):
    help = "Inspect and operate guarded tasks. Each subcommand has its own --help."
    # These commands are for when things are broken, so another app's error must not stop them.
    requires_system_checks = ()
    _command_line: list[str] | None = None

    def run_from_argv(self, argv: list[str]) -> None:
        self._command_line = argv[2:]
        try:
            super().run_from_argv(argv)
            sys.stdout.flush()
        except CommandError as error:  # which Django lets through under --traceback
            sys.exit(error.returncode)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            # The reader has left, as `head` does. Python would complain when it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_BROKEN_PIPE)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--skip-checks", action="store_true", help=SUPPRESS)
        parsers = parser.add_subparsers(
            title="subcommands", dest="subcommand", metavar="SUBCOMMAND", required=True
        )
        for name, subcommand in _SUBCOMMANDS.items():
            description = inspect.getdoc(subcommand) or ""
            subparser = parsers.add_parser(
                name,
                help=description.partition("\n")[0],
                description=description,
                formatter_class=RawDescriptionHelpFormatter,
            )
            subcommand(self).add_arguments(subparser)
            _accept_django_options(subparser)
            self._route_usage_errors(subparser)
        self._route_usage_errors(parser)

    def handle(self, *_: Any, **options: Any) -> None:
        subcommand = _SUBCOMMANDS[options["subcommand"]](self)
        try:
            code = subcommand.handle(Namespace(**options))
        except BrokenPipeError:
            raise
        except Exception as error:
            if options["traceback"]:
                # Printed, not raised: the exit code has to keep its meaning.
                self.stderr.write(traceback.format_exc())
            if isinstance(error, CommandError) and error.returncode != 1:
                raise
            subcommand.fail(_explain(error))
        if code:
            sys.exit(code)

    def _route_usage_errors(self, parser: ArgumentParser) -> None:
        if self._command_line is not None:
            vars(parser)["error"] = partial(self._reject_usage, parser)

    def _reject_usage(self, parser: ArgumentParser, message: str) -> NoReturn:
        named = (_SUBCOMMANDS[word] for word in self._command_line or () if word in _SUBCOMMANDS)
        next(named, Subcommand)(self).reject_usage(parser, message)


def _accept_django_options(parser: ArgumentParser) -> None:
    """Django takes these only before the subcommand, but people put them last."""
    hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
    parser.add_argument("-v", "--verbosity", type=int, choices=range(4), **hidden)
    for option in ("--settings", "--pythonpath"):
        parser.add_argument(option, **hidden)
    for flag in ("--traceback", "--no-color", "--force-color", "--skip-checks"):
        parser.add_argument(flag, action="store_true", **hidden)


def _explain(error: Exception) -> str:
    cause = first_line(error)
    if isinstance(error, StoreUnavailableError | Error):
        return f"The lease database is unreachable or not migrated ({cause})."
    if isinstance(error, CommandError | OperationError | ImproperlyConfigured | ValueError):
        return cause
    return f"{type(error).__name__}: {cause} (--traceback shows where)."
