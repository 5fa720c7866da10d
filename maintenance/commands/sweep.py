from argparse import Namespace

from maintenance.status.current import local_specs
from maintenance.store import sweeping
from maintenance.sweeper import periodic

from .base import Subcommand


class Sweep(Subcommand):
    """Do one pass of what workers do in the background: expiry, wakes, alerts, old history.

    Safe beside any number of workers. Run it from cron to get alerts when every worker is down.
    It logs the alerts that it raises, and is otherwise silent unless it fails.
    """

    name = "sweep"

    def handle(self, options: Namespace) -> None:
        # This also loads the Celery apps, through which calls are woken.
        specs, errors = local_specs()
        sweeping.apply_deploy(spec for spec in specs if spec.name not in errors)
        sweeping.sweep_calls()
        periodic.run_all()
