import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from django.core.management.base import CommandError

from maintenance import times
from maintenance.exceptions import OperationError
from maintenance.operations import actions
from maintenance.rules.records import Pause, Scope
from maintenance.status.current import Status
from maintenance.status.diagnosis import describe_holder, describe_pause
from maintenance.status.names import UnknownNameError, check_lease, find_task, suggestions
from maintenance.wording import duration, plural

from .base import GAVE_UP, Subcommand, add_operator_arguments, operator_from, readable_status

_POLL_SECONDS = 0.5


class PauseWork(Subcommand):
    """Hold back a task, a lease or everything, until a set time.

    Running work finishes, or steps aside at its next checkpoint. Calls that arrive meanwhile wait,
    and run when the pause ends. Pausing the same thing again moves the end.

    example, before a deploy:
      maintenance pause --all --for 30m --reason "release 4.2" --wait 10m
    """

    name = "pause"

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_target_arguments(parser)
        end = parser.add_mutually_exclusive_group(required=True)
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
            const=float("inf"),
            type=times.duration_or_zero,
            metavar="DURATION",
            help=f"block until the running work has ended; exit {GAVE_UP} if this much time, "
            "or the pause, runs out first",
        )
        parser.add_argument(
            "--force", action="store_true", help="accept a name that is not known yet"
        )
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        scope, name = _target(options)
        status = readable_status()
        if not options.force:
            name = _known_name(status, scope, name)
        length = options.length or options.until - (status.now or 0)
        if length <= 0:
            raise CommandError(f"{times.local(options.until)} is in the past.")
        pause = actions.pause(scope, name, length, operator_from(options))
        self.say(
            f"Paused {_describe(scope, name)} for {duration(length)}, "
            f"until {times.local(pause.ends_at)}."
        )
        status = readable_status()
        holders = status.holders_under(pause)
        self.say(*(describe_holder(lease, call, status.now or 0) for lease, call in holders))
        if not _running(status, pause):
            self.say("Nothing that it covers is running.")
        elif options.wait is not None:
            self._drain(pause, options.wait)

    def _drain(self, pause: Pause, patience: float) -> None:
        give_up_at = time.monotonic() + patience
        self.say("Waiting for that work to end.")
        while True:
            time.sleep(max(0, min(_POLL_SECONDS, give_up_at - time.monotonic())))
            status = readable_status()
            # First, because with no pause an idle moment says nothing about the next.
            if not any((p.scope, p.name) == (pause.scope, pause.name) for p in status.pauses):
                raise CommandError("The pause ended before the work did.", returncode=GAVE_UP)
            if not (running := _running(status, pause)):
                break
            if time.monotonic() >= give_up_at:
                raise CommandError(
                    f"Gave up after {duration(patience)}, with {plural(running, 'run')} still "
                    "going. The pause stays in force.",
                    returncode=GAVE_UP,
                )
        expired = status.holders_under(pause)
        self.say(*(describe_holder(lease, call, status.now or 0) for lease, call in expired))
        self.say("Drained: nothing that it covers is running.")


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
            actions.resume(scope, name, operator_from(options))
        except OperationError as error:
            raise CommandError(f"{error} {_what_is_paused(scope, name)}") from None
        self.say(f"Resumed {_describe(scope, name)}.")
        status = readable_status()
        for pause in status.pauses:
            what = _describe(pause.scope, pause.name)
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


def _describe(scope: str, name: str) -> str:
    return "everything" if scope == Scope.ALL else f"the {scope} {name!r}"


def _what_is_paused(scope: Scope, name: str) -> str:
    pauses = readable_status().pauses
    if close := suggestions(name, [pause.name for pause in pauses if pause.scope == scope]):
        return f"Did you mean {close[0]!r}?"
    paused = ", ".join(_describe(pause.scope, pause.name) for pause in pauses)
    return f"Paused: {paused}." if paused else "Nothing is paused."


def _running(status: Status, pause: Pause) -> int:
    """An expired hold is shown but not waited for: it may stay on record for a day."""
    now = status.now or 0
    return len({call.id for _, call in status.holders_under(pause) if not call.hold_expired(now)})
