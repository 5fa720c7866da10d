import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.core.management.base import CommandError

from maintenance import times
from maintenance.celery.discovery import followed_tasks
from maintenance.exceptions import Deferred, LeaseLost
from maintenance.outcomes import DeferralOutcome
from maintenance.rules.limits import NAME_LENGTH
from maintenance.runtime.inline import hold
from maintenance.runtime.nesting import environment
from maintenance.signals import task_deferred
from maintenance.status.current import read_status
from maintenance.status.diagnosis import describe_holder, describe_pause
from maintenance.status.names import suggestions
from maintenance.wording import duration, printable

from .base import GAVE_UP, Subcommand
from .program import Program, add_program_argument, program_in

LEASE_LOST = 76
_HOLD_OPTIONS = {
    "max_wait": "how long a wait is acceptable; orders the queue and is the alarm threshold",
    "max_hold": "a longer hold is reported as overrunning",
    "lease_ttl": "how long the lease outlasts a silent `run`",
    "stale_after": "no success for this long is reported as overdue",
}


class Run(Subcommand):
    """Run a program under a lease, in the same queue as the tasks.

    No shell is involved, and signals are passed on. If the lease is lost or `run` is killed, the
    program and its children are stopped. The exit code is the program's (128 + N for signal N), or:

      75   gave up waiting; the program was not started
      76   the lease was lost; the program was stopped
      125  `run` itself failed
      126  the program could not be started
      127  the program was not found

    example:
      maintenance run --lease heavy --name dump --wait 10m -- pg_dump -f shop.sql shop
    """

    name = "run"
    failure_code = 125

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.usage = "%(prog)s (--lease LEASE | --no-lease) [options] -- PROGRAM [ARGUMENT ...]"
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument(
            "--lease", action="append", default=[], help="repeat it to take several, all or none"
        )
        which.add_argument(
            "--no-lease",
            action="store_true",
            help="only watch it: it runs at once, whatever else does",
        )
        parser.add_argument("--name", help="what status calls this job (default: run:PROGRAM)")
        parser.add_argument(
            "--wait",
            type=times.duration_or_zero,
            default=0,
            metavar="DURATION",
            help="how long to wait for a turn (default: not at all)",
        )
        for option, meaning in _HOLD_OPTIONS.items():
            flag = f"--{option.replace('_', '-')}"
            parser.add_argument(
                flag, type=times.positive_duration, metavar="DURATION", help=meaning
            )
        parser.add_argument(
            "--kill-after",
            type=times.duration_or_zero,
            default=5,
            metavar="DURATION",
            help="when stopping the program, the time between SIGTERM and SIGKILL (default: 5s)",
        )
        add_program_argument(parser)

    def handle(self, options: Namespace) -> int:
        argv = program_in(options)
        if not argv:
            raise CommandError("Name the program to run, after `--`.")
        options.name = options.name or f"run:{Path(argv[0]).name}"[:NAME_LENGTH]
        self._check_names(options)
        program = Program(argv, options.kill_after)
        tuning = {option: getattr(options, option) for option in _HOLD_OPTIONS}
        leases, asked_at = ", ".join(map(repr, options.lease)), time.monotonic()
        try:
            with (
                program.taking_signals(),
                self._explaining_the_wait(options) as deferrals,
                hold(options.lease, name=options.name, wait=options.wait, **tuning) as held,
            ):
                if deferrals:
                    self._progress(options, f"Got {leases} after {_since(asked_at)}.")
                code, problem = program.run(os.environ | environment(held))
                if problem:
                    self.remark(problem)
                if code:
                    held.fail(f"exit code {code}")
        except Deferred as refusal:
            waited = f" after {_since(asked_at)}" if options.wait else ""
            message = f"Gave up on {leases}{waited}: {_cause(refusal.outcome)}."
            raise CommandError(printable(message), returncode=GAVE_UP) from None
        except LeaseLost as lost:
            message = f"Lost {leases}. {lost} The program is no longer running."
            raise CommandError(message, returncode=LEASE_LOST) from None
        return code

    def _check_names(self, options: Namespace) -> None:
        # A watched program must not wait for the database.
        status = read_status() if options.lease else None
        task = status and status.task(options.name)
        if (task and task.facts.spec.app is not None) or options.name in followed_tasks():
            raise CommandError(
                f"{options.name!r} is a Celery task, and this run would count as its own. "
                "Choose another --name."
            )
        # A new lease is no error, since scripts may have one to themselves.
        known = {lease.name for lease in status.leases} if status else set()
        for lease in set(options.lease) - known:
            if close := suggestions(lease, known):
                self._progress(options, f"No task uses {lease!r}. Did you mean {close[0]!r}?")

    @contextmanager
    def _explaining_the_wait(self, options: Namespace) -> Iterator[set[str]]:
        causes: set[str] = set()

        def explain(outcome: DeferralOutcome, **_: object) -> None:
            # A decision also announces the deferrals of the other calls that it touched.
            if outcome.task_name == options.name and _cause(outcome) not in causes:
                causes.add(_cause(outcome))
                leases = ", ".join(map(repr, options.lease))
                wait = f"Waiting up to {duration(options.wait)} for {leases}: {_cause(outcome)}."
                self._progress(options, wait)
                if outcome.deferred_since:
                    self._progress(options, *_obstacles(outcome.task_name, options.lease))

        if options.wait:
            task_deferred.connect(explain)
        try:
            yield causes
        finally:
            task_deferred.disconnect(explain)

    def _progress(self, options: Namespace, *lines: str) -> None:
        for line in lines if options.verbosity else ():
            self.remark(line)


def _cause(outcome: DeferralOutcome) -> str:
    return outcome.reason + (f", blocked by {outcome.blocked_by}" if outcome.blocked_by else "")


def _obstacles(name: str, leases: list[str]) -> Iterator[str]:
    status = read_status()
    now = status.now or 0
    yield from (describe_pause(p, now) for p in status.pauses if p.covers(name, tuple(leases)))
    for lease in status.leases:
        if lease.name in leases:
            yield from (describe_holder(lease.name, holder, now) for holder in lease.holders)


def _since(moment: float) -> str:
    return duration(time.monotonic() - moment)
