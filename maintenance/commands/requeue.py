from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from maintenance.operations import deploys
from maintenance.rules.limits import checked_name
from maintenance.status.names import find_task
from maintenance.wording import plural

from .base import Subcommand, add_operator_arguments, operator_from, readable_status


class Requeue(Subcommand):
    """Hand parked calls back to the broker, for a rename or an uninstall.

    They go to their queues as they were first sent, and lose their places. A worker that still
    guards the task parks them again. Before an uninstall, pause everything, then stop the workers.

    examples:
      maintenance requeue shop.tasks.backup --as shop.backups.run
      maintenance requeue
    """

    name = "requeue"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("task", nargs="?", metavar="TASK", help="only this task's calls")
        parser.add_argument("--as", dest="new_name", metavar="NEW_NAME", help="the task's new name")
        parser.add_argument(
            "--force", action="store_true", help="accept a task that this process cannot import"
        )
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        if options.new_name is not None and not options.task:
            raise CommandError("--as renames one task. Name it.")
        if options.new_name is not None:
            checked_name(options.new_name, "task name")
        status = readable_status()
        task = options.task and find_task(status, options.task).name
        by = operator_from(options)
        counts, woken = deploys.requeue(task, options.new_name, by, force=options.force)
        renamed = f" as {options.new_name!r}" if options.new_name else ""
        for name, count in counts.items():
            self.say(f"Requeued {plural(count, 'call')} of {name!r}{renamed}.")
        if not counts:
            self.say("No call was requeued.")
        if woken:
            self.say(
                f"{plural(woken, 'call')} had been woken already. A wake that is still in the "
                "broker runs as a second call once this app is uninstalled."
            )
        if left := sum(map(len, deploys.restored_calls(task).values())):
            raise CommandError(
                f"Left {plural(left, 'restored call')}, which may have run already. "
                "See `maintenance restored`."
            )
