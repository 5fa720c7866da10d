from argparse import ArgumentParser, Namespace

from maintenance.forecast.ahead import Ahead
from maintenance.status.diagnosis import diagnose
from maintenance.status.names import find_jobs, find_task

from .base import Subcommand, readable_status


class Why(Subcommand):
    """Explain a task's state: what it waits for, who is in the way, and for how long."""

    name = "why"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("task", metavar="TASK", help="a task's name, or that of a hold")
        parser.add_argument("--job", help="only this job, by its name, its id or a pattern")

    def handle(self, options: Namespace) -> None:
        status = readable_status()
        task = find_task(status, options.task)
        if options.job is not None:
            task = find_jobs(task, options.job)[0].status
        expected = Ahead.of_task(status, task).sentences(task)
        self.say(*diagnose(status, task, expected=expected))
