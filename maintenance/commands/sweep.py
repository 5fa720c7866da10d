from argparse import Namespace

from maintenance.celery.discovery import guarded_tasks
from maintenance.celery.sweeping import sweep_calls
from maintenance.sweeper import periodic

from .base import Subcommand


class Sweep(Subcommand):
    """Do one pass of what workers do in the background: expiry, wakes, alerts, old history.

    Safe beside any number of workers. Run it from cron to get alerts when every worker is down.
    It logs the alerts that it raises, and is otherwise silent unless it fails.
    """

    name = "sweep"

    def handle(self, options: Namespace) -> None:
        guarded_tasks()  # a call is woken through its own Celery app, which has to be loaded
        sweep_calls()
        periodic.run_all()
