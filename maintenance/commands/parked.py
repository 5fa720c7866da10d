from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from maintenance import times
from maintenance.status.names import find_task
from maintenance.status.parked import ParkedCalls, describe_stage
from maintenance.status.progress import describe_progress
from maintenance.wording import plural

from .base import Subcommand, readable_status


class ShowParked(Subcommand):
    """List a task's parked calls, oldest first, with the ids that `cancel` takes."""

    name = "parked"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("task", metavar="TASK", help="a task's name, or that of a hold")
        parser.add_argument("--job", help="only the jobs with this name, id or pattern")
        parser.add_argument("--limit", type=int, default=100, metavar="N", help="(default: 100)")

    def handle(self, options: Namespace) -> None:
        if options.limit < 1:
            raise CommandError("--limit must be at least 1.", returncode=2)
        status = readable_status()
        parked, now = ParkedCalls.of(find_task(status, options.task), options.job), status.now or 0
        total = parked.count()
        rows = [
            (
                call.public_id,
                call.job.name or ", ".join(call.lease_set),
                times.relative(call.arrived_at, now),
                describe_stage(call, now),
                describe_progress(call, now),
            )
            for call in parked[: min(options.limit, total)]
        ]
        if not rows:
            self.say("No call is parked.")
            return
        self.table(("ID", "JOB", "ARRIVED", "STATE", "PROGRESS"), rows)
        if total > len(rows):
            self.say(f"... and {plural(total - len(rows), 'more call')}; raise --limit for those.")
