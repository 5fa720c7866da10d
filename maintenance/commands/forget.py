from argparse import ArgumentParser, Namespace

from maintenance.operations import actions
from maintenance.status.current import read_status
from maintenance.status.names import find_task
from maintenance.wording import plural

from .base import Subcommand, add_operator_arguments, operator_from, readable_status


class Forget(Subcommand):
    """Drop a renamed or removed task's waiting calls, streak and state.

    The dropped calls never run. Its history is kept, and a run in progress is left to finish.
    """

    name = "forget"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("task", metavar="TASK", help="a task's name, or that of a hold")
        parser.add_argument(
            "--lease",
            help="for a tenant that is gone: clear only the failure, lateness or given-up work "
            "on this lease, and drop no call",
        )
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        name = find_task(readable_status(), options.task).name
        if options.lease is not None:
            actions.forget_lease(name, options.lease, operator_from(options))
            self.say(f"Forgot what was on record against {name!r} on {options.lease!r}.")
            return
        dropped = actions.forget(name, operator_from(options))
        self.say(f"Forgot {name!r}, and dropped {plural(dropped, 'waiting call')}.")
        if remaining := read_status().task(name):
            why = "a run is in progress" if remaining.facts.holds else "the code still defines it"
            self.say(f"It stays listed, as {remaining.state}, because {why}.")
