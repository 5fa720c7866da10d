import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from django.core.management.base import CommandError

from maintenance import times
from maintenance.celery import crontabs
from maintenance.celery.discovery import followed_tasks
from maintenance.exceptions import Defer, Deferred, LeaseLost
from maintenance.outcomes import DeferralOutcome
from maintenance.rules.leases import shared
from maintenance.rules.limits import NAME_LENGTH
from maintenance.rules.records import Reason
from maintenance.runtime.hold import Hold
from maintenance.runtime.inline import hold
from maintenance.runtime.nesting import environment
from maintenance.signals import task_deferred
from maintenance.status.current import read_status
from maintenance.status.diagnosis import describe_holders, describe_pause
from maintenance.status.names import suggestions
from maintenance.status.rates import describe_rate
from maintenance.wording import duration, printable

from .base import GAVE_UP, Subcommand
from .program import Program, add_program_argument, program_in

LEASE_LOST = 76
_MOST_HOLDERS = 5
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

      75   gave up waiting, or the window closed; the program was not started, or has ended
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
        leases = "(--lease LEASE | --shared LEASE | --no-lease)"
        parser.usage = f"%(prog)s {leases} [options] -- PROGRAM [ARGUMENT ...]"
        parser.add_argument(
            "--lease", action="append", default=[], help="repeat it to take several, all or none"
        )
        parser.add_argument(
            "--shared",
            action="append",
            default=[],
            metavar="LEASE",
            help="like --lease, but held together with other shared holders",
        )
        parser.add_argument(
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
            "--window",
            type=crontabs.window,
            help="when it may start, in Celery's time zone: 22:00-05:00, or five cron fields",
        )
        parser.add_argument(
            "--stay-in-window",
            action="store_true",
            help="when the window closes, send SIGTERM, wait for the program to end, and exit 75",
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
        options.lease = [*options.lease, *map(shared, options.shared)]
        if bool(options.lease) == options.no_lease:
            raise CommandError("Give either --no-lease, or leases with --lease or --shared.")
        options.name = options.name or f"run:{Path(argv[0]).name}"[:NAME_LENGTH]
        self._check_names(options)
        program = Program(argv, options.kill_after)
        tuning = {option: getattr(options, option) for option in (*_HOLD_OPTIONS, "window")}
        # A project's default is about checkpoints, and must not have a program stopped.
        tuning["stay_in_window"] = options.stay_in_window
        leases, asked_at = ", ".join(map(repr, options.lease)), time.monotonic()
        ended = None
        try:
            with (
                program.taking_signals(),
                self._explaining_the_wait(options) as deferrals,
                hold(options.lease, name=options.name, wait=options.wait, **tuning) as held,
            ):
                if deferrals:
                    self._progress(options, f"Got {leases} after {_since(asked_at)}.")
                watch = partial(self._window_has_closed, options, held)
                env = os.environ | environment(held)
                ended = program.run(env, watch if options.stay_in_window else None)
                if ended.problem:
                    self.remark(ended.problem)
                # Even after exit code 0: many programs give that when they are told to stop.
                if ended.wound_down:
                    raise Defer(Reason.OUTSIDE_WINDOW.value)
                if ended.code:
                    held.fail(f"exit code {ended.code}")
        except Deferred as refusal:
            if ended:
                message = f"The window closed, and the program ended with exit code {ended.code}."
                raise CommandError(message, returncode=GAVE_UP) from None
            waited = f" after {_since(asked_at)}" if options.wait else ""
            message = f"Gave up on {leases}{waited}: {_cause(refusal.outcome)}."
            raise CommandError(printable(message), returncode=GAVE_UP) from None
        except LeaseLost as lost:
            message = f"Lost {leases}. {lost} The program is no longer running."
            raise CommandError(message, returncode=LEASE_LOST) from None
        return ended.code

    def _window_has_closed(self, options: Namespace, held: Hold) -> bool:
        try:
            held._defer_if_window_closed()
        except Defer:
            self._progress(options, "The window has closed. Asking the program to end.")
            return True
        return False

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
    wanted = [lease for lease in status.leases if lease.name in leases]
    held = ((lease.name, holder) for lease in wanted for holder in lease.holders)
    yield from describe_holders(held, now, _MOST_HOLDERS)
    for lease in wanted:
        if use := lease.rate:
            yield describe_rate(lease.name, use.rate, use.used)


def _since(moment: float) -> str:
    return duration(time.monotonic() - moment)
