import os
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from math import inf

from django.core.management.base import CommandError

from maintenance import times
from maintenance.exceptions import OperationError
from maintenance.operations import actions, deploys
from maintenance.operations.actions import describe_target
from maintenance.rules.records import Pause, Scope
from maintenance.runtime import nesting
from maintenance.runtime.hold import chain
from maintenance.status.current import Status
from maintenance.status.diagnosis import describe_holders, describe_pause
from maintenance.status.names import UnknownNameError, check_lease, find_task, suggestions
from maintenance.wording import duration, plural

from .base import GAVE_UP, Subcommand, add_operator_arguments, operator_from, readable_status
from .program import Program, add_program_argument, program_in

_MOST_HOLDERS = 20
_POLL_SECONDS = 0.5
_NOT_STARTED = "The program was not started."


class PauseWork(Subcommand):
    """Hold back a task, a lease or everything, until a set time.

    Running work finishes, or steps aside at its next checkpoint. Calls that arrive meanwhile wait,
    and run when the pause ends. Pausing the same thing again moves the end.

    With a program, it waits for the running work to end, runs the program, and ends its pause. The
    program's own holds and direct calls are not held back. The exit code is then the program's.

    examples:
      maintenance pause --lease heavy --for 2h --reason "new disks"
      maintenance pause --all --wait 10m -- ./deploy.sh
    """

    name = "pause"
    _has_program = False  # standard output is then the program's

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_target_arguments(parser)
        end = parser.add_mutually_exclusive_group()
        end.add_argument(
            "--for",
            dest="length",
            type=times.positive_duration,
            metavar="DURATION",
            help="how long, like 90m or '2 hours'",
        )
        end.add_argument(
            "--until",
            type=times.date,
            metavar="DATE",
            help="like '2030-01-31 18:00', in TIME_ZONE unless it has an offset",
        )
        parser.add_argument(
            "--wait",
            nargs="?",
            const=inf,
            type=times.duration_or_zero,
            metavar="DURATION",
            help=f"block until the running work has ended; exit {GAVE_UP} if this much time, "
            "or the pause, runs out first",
        )
        parser.add_argument(
            "--force", action="store_true", help="accept a name that is not known yet"
        )
        add_operator_arguments(parser)
        add_program_argument(parser)

    def handle(self, options: Namespace) -> int:
        scope, name = _target(options)
        argv = program_in(options)
        if argv and options.program[0] != "--":  # such as the rest of `--for 2 hours`
            raise CommandError(f"Unexpected {argv[0]!r}. A program goes after `--`.", returncode=2)
        if not (argv or options.length or options.until):
            raise CommandError("Give --for, --until, or a program after `--`.", returncode=2)
        status = readable_status()
        if not options.force:
            name = _known_name(status, scope, name)
        length = options.until - (status.now or 0) if options.until else options.length
        if options.until and length <= 0:
            raise CommandError(f"{times.local(options.until)} is in the past.")
        if argv:
            return self._around(Program(argv), scope, name, length, options)
        with self.acting():
            pause = actions.pause(scope, name, length, operator_from(options), status=status)
            self.say(
                f"Paused {describe_target(scope, name)} for {duration(length)}, "
                f"until {times.local(pause.ends_at)}."
            )
        self._report_holders(pause, options.wait)
        return 0

    def _around(
        self, program: Program, scope: Scope, name: str, length: float | None, options: Namespace
    ) -> int:
        self._has_program = True
        paused = deploys.paused(scope, name, length, operator_from(options), "while a program runs")
        with program.taking_signals(), paused as pause:
            self._tell(f"Paused {describe_target(scope, name)}.")
            self._report_holders(pause, inf if options.wait is None else options.wait)
            tokens = ",".join((*nesting.pauses(), pause.token))
            code, problem, _ = program.run(os.environ | {nesting.PAUSE_VARIABLE: tokens})
            if problem:
                self._tell(problem)
        return code

    def _tell(self, *lines: str) -> None:
        for line in lines:
            (self.remark if self._has_program else self.say)(line)

    def _report_holders(self, pause: Pause, patience: float | None) -> None:
        status = readable_status()
        holders = status.holders_under(pause)
        self._tell(*describe_holders(holders, status.now or 0, _MOST_HOLDERS))
        if not _running(status, pause):
            self._tell("Nothing that it covers is running.")
        elif patience is not None:
            self._drain(pause, patience)

    def _drain(self, pause: Pause, patience: float) -> None:
        give_up_at = time.monotonic() + patience
        self._tell("Waiting for that work to end.")
        while True:
            time.sleep(max(0, min(_POLL_SECONDS, give_up_at - time.monotonic())))
            status = readable_status()
            # First, because with no pause an idle moment says nothing about the next.
            if not any(_continues(pause, other) for other in status.pauses):
                raise CommandError("The pause ended before the work did.", returncode=GAVE_UP)
            if not (running := _running(status, pause)):
                break
            if time.monotonic() >= give_up_at:
                outcome = _NOT_STARTED if self._has_program else "The pause stays in force."
                raise CommandError(
                    f"Gave up after {duration(patience)}, with {plural(running, 'run')} still "
                    f"going. {outcome}",
                    returncode=GAVE_UP,
                )
        expired = status.holders_under(pause)
        self._tell(*describe_holders(expired, status.now or 0, _MOST_HOLDERS))
        self._tell("Drained: nothing that it covers is running.")


class ResumeWork(Subcommand):
    """End a pause early, and wake the calls that waited for it."""

    name = "resume"

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_target_arguments(parser)
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        scope, name = _target(options)
        before = readable_status()
        if scope == Scope.TASK and name not in {pause.name for pause in before.pauses}:
            with suppress(UnknownNameError):
                name = find_task(before, name).name
        try:
            with self.acting():
                actions.resume(scope, name, operator_from(options))
                self.say(f"Resumed {describe_target(scope, name)}.")
        except OperationError as error:
            raise CommandError(f"{error} {_what_is_paused(scope, name)}") from None
        status = readable_status()
        for pause in status.pauses:
            what = describe_target(pause.scope, pause.name)
            self.say(f"Still in force for {what}: {describe_pause(pause, status.now or 0)}")


def _add_target_arguments(parser: ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--task", metavar="TASK", help="one task")
    target.add_argument("--lease", metavar="LEASE", help="whatever needs this lease")
    target.add_argument("--all", action="store_true", help="everything")


def _target(options: Namespace) -> tuple[Scope, str]:
    if options.all:
        return Scope.ALL, ""
    return (Scope.LEASE, options.lease) if options.task is None else (Scope.TASK, options.task)


def _known_name(status: Status, scope: Scope, name: str) -> str:
    """A mistyped pause would hold nothing back, and report at once that nothing runs."""
    try:
        if scope == Scope.TASK:
            return find_task(status, name).name
        if scope == Scope.LEASE:
            check_lease(status, name)
    except UnknownNameError as error:
        raise CommandError(f"{error} To pause it all the same, add --force.") from None
    return name


def _what_is_paused(scope: Scope, name: str) -> str:
    pauses = readable_status().pauses
    if close := suggestions(name, [pause.name for pause in pauses if pause.scope == scope]):
        return f"Did you mean {close[0]!r}?"
    paused = ", ".join(describe_target(pause.scope, pause.name) for pause in pauses)
    return f"Paused: {paused}." if paused else "Nothing is paused."


def _running(status: Status, pause: Pause) -> int:
    """An expired hold is shown but not waited for: it may stay on record for a day."""
    now = status.now or 0
    # Nor are the holds that this command itself runs under, which cannot end before it does.
    own = {link._call.id for link in chain(nesting.inherited())}
    return len({c.id for _, c in status.holders_under(pause) if not c.hold_expired(now)} - own)


def _continues(pause: Pause, other: Pause) -> bool:
    return (other.scope, other.name, other.token) == (pause.scope, pause.name, pause.token)
