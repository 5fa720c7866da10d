import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import NoReturn

from maintenance.status.current import TaskStatus
from maintenance.status.diagnosis import headline
from maintenance.status.names import find_task
from maintenance.wording import plural

from .base import Subcommand, readable_status

_LABELS = ("OK", "WARNING", "CRITICAL", "UNKNOWN")
_MOST_NAMED = 3


class Check(Subcommand):
    """Print one line, and exit as monitoring systems expect.

      0  OK
      1  WARNING   for example, a task is overrunning, or paused for longer than its max_wait
      2  CRITICAL  for example, a task is starved, overdue or failing
      3  UNKNOWN   the database cannot be read or written, or the command line is wrong

    Needs no broker or worker.
    """

    name = "check"
    failure_code = 3

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--task",
            action="extend",
            nargs="+",
            dest="tasks",
            metavar="TASK",
            help="check only these tasks (default: all)",
        )

    def handle(self, options: Namespace) -> int:
        status = readable_status()
        if status.refusal:
            self.fail(status.refusal)
        chosen = {find_task(status, name).name for name in options.tasks or ()}
        tasks = [task for task in status.tasks if not chosen or task.name in chosen]
        severity = max((task.severity for task in tasks), default=0)
        self._verdict(severity, _trouble(tasks) if severity else _state_counts(tasks))
        return severity

    def fail(self, message: str) -> NoReturn:
        self._verdict(self.failure_code, message)
        sys.exit(self.failure_code)

    def reject_usage(self, parser: ArgumentParser, message: str) -> NoReturn:
        self.fail(f"{parser.prog}: {message}")

    def _verdict(self, severity: int, text: str) -> None:
        # Nagios and its kin would read whatever follows a bar as performance data.
        self.say(f"{_LABELS[severity]}: {text.replace('|', '/')}")


def _trouble(tasks: list[TaskStatus]) -> str:
    # Each task's worst job comes first, so that one task's many jobs do not hide another task.
    troubles = (
        (place, task, found) for task in tasks for place, found in enumerate(task.troubles())
    )
    bad = sorted(troubles, key=lambda trouble: trouble[0])
    named = [headline(task, finding) for _, task, finding in bad[:_MOST_NAMED]]
    more = len(bad) - len(named)
    return "; ".join([*named, f"and {more:,} more"] if more else named)


def _state_counts(tasks: list[TaskStatus]) -> str:
    states = ", ".join(f"{n:,} {state}" for state, n in Counter(t.state for t in tasks).items())
    return f"{plural(len(tasks), 'task')} ({states})" if tasks else "no guarded task is known"
