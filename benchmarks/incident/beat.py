from celery.beat import Scheduler
from django.conf import settings

from benchmarks.incident.scenario import OVER
from tests.harness.inside import gate_is_open, record, site_directory


class WitnessedScheduler(Scheduler):
    """Celery's scheduler. It tells the witness what falls due, and ends the replay."""

    backups = 0

    def apply_entry(self, entry, producer=None):
        if gate_is_open(OVER):
            return
        self.backups += entry.task == "backup"
        # Ending when one more would be due leaves the last backup a whole period, like the rest.
        if self.backups > settings.BACKUPS:
            record(OVER)
            (site_directory() / "gates" / OVER).touch()
        else:
            record("due", task=entry.task)
            super().apply_entry(entry, producer)
