from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from maintenance.operations import deploys
from maintenance.status.names import find_task
from maintenance.store import operations
from maintenance.wording import plural

from .base import Subcommand, add_operator_arguments, operator_from, readable_status


class RestoredCalls(Subcommand):
    """Deal with the calls that came back with a restored backup, and may have run since.

      list  how many wait, by task (the default)
      run   let them queue for their leases again
      drop  end them as REVOKED
      mark  say that the database has been restored, where it does not show that itself;
            run this before any worker starts

    Ticks are not held back: their schedule would soon send another anyway.
    """

    name = "restored"

    def add_arguments(self, parser: ArgumentParser) -> None:
        choices = ["list", "run", "drop", "mark"]
        parser.add_argument("action", nargs="?", type=str.lower, choices=choices, default="list")
        parser.add_argument("task", nargs="?", metavar="TASK", help="only this task's calls")
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        status = readable_status()
        task = options.task and find_task(status, options.task).name
        if options.action in ("run", "drop"):
            run = options.action == "run"
            verb, by = "Queued" if run else "Dropped", operator_from(options)
            with self.acting():
                for name, count in deploys.decide_restored(task, by, run=run).items():
                    self.say(f"{verb} {plural(count, 'call')} of {name!r}.")
            return
        if options.action == "mark":
            if task:
                raise CommandError("A restore concerns every task. Leave the name out.")
            operations.mark_restored(operator_from(options))
        if calls := deploys.restored_calls(task):
            self.table(
                ("TASK", "RESTORED CALLS"), ((name, len(ids)) for name, ids in calls.items())
            )
            self.say("", "Decide with `maintenance restored run` or `maintenance restored drop`.")
        else:
            self.say("No restored call is waiting.")
