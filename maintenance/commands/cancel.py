from argparse import ArgumentParser, Namespace

from maintenance.operations import actions
from maintenance.rules.limits import checked_name
from maintenance.status.parked import find_calls

from .base import Subcommand, add_operator_arguments, operator_from


class Cancel(Subcommand):
    """Drop a parked call, or stop a running one at its next checkpoint.

    It ends as REVOKED, which is neither a success nor a failure. A run that returns or fails
    first keeps its own result. `why` shows the ids of running calls, and `parked` the others.

    example:
      maintenance cancel 0b9e6c1e-5a0f-4d0e-9d57-3f1c2a7b8e44 --reason "wrong tenant"
    """

    name = "cancel"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", help="Celery's task id, or the id of a hold")
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        with self.acting():
            for call in find_calls(checked_name(options.id, "id")):
                self.say(actions.cancel(call, operator_from(options)))
