from argparse import ArgumentParser, Namespace

from maintenance.operations import actions
from maintenance.status.current import read_status
from maintenance.status.names import find_task
from maintenance.wording import plural

from .base import Subcommand, add_operator_arguments, operator_from, readable_status


class Forget(Subcommand):
    """Drop a renamed or removed task's waiting calls, streak and state.

    The dropped calls never run. Its history is kept, and a run in progress is left to finish.

    With --job, --lease or --failures it drops no call. It then clears what is on record against
    some jobs: a failure, lateness, or work that gave up.

    examples:
      maintenance forget sync --job 'tenant-1*'
      maintenance forget sync --failures
    """

    name = "forget"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("task", metavar="TASK", help="a task's name, or that of a hold")
        only = parser.add_mutually_exclusive_group()
        only.add_argument("--job", help="only the jobs with this name, id or pattern")
        only.add_argument("--lease", help="only the jobs on this lease, or on a pattern of leases")
        only.add_argument("--failures", action="store_true", help="only the failures, of all jobs")
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        with self.acting():
            self._forget(options)

    def _forget(self, options: Namespace) -> None:
        task = find_task(readable_status(), options.task)
        name = task.name
        if options.failures or options.job is not None or options.lease is not None:
            by = operator_from(options)
            cleared = actions.forget_jobs(task, by, job=options.job, lease=options.lease)
            self.say(f"Cleared {plural(cleared, 'job')} of {name!r}, and dropped no call.")
            return
        dropped = actions.forget(name, operator_from(options))
        self.say(f"Forgot {name!r}, and dropped {plural(dropped, 'waiting call')}.")
        if remaining := read_status().task(name):
            why = "a run is in progress" if remaining.facts.holds else "the code still defines it"
            self.say(f"It stays listed, as {remaining.state}, because {why}.")
