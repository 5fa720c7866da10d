"""Work that one sweeper does for all of them, now and then."""

import logging
from collections.abc import Callable, Mapping

from maintenance.alerts import outbox, review
from maintenance.beat import periodic_tasks
from maintenance.exceptions import StoreUnavailableError
from maintenance.operations import clocks
from maintenance.store import ageing, database, pruning, sweeping

logger = logging.getLogger("maintenance")

#: By name: the seconds between two runs, and the work.
STEPS: dict[str, tuple[float, Callable[[], object]]] = {
    "schedules": (10, clocks.start),
    "alerts": (5, review.review),
    "restores": (30, sweeping.look_for_restore),
    "streaks": (30, sweeping.recount_streaks),
    "prune": (15, pruning.prune),
    "ageing": (60, lambda: ageing.age_out_jobs(periodic_tasks.scheduled_elsewhere())),
}


def run_due(due: Mapping[str, bool]) -> None:
    """Run the steps that `due` marks as due, and those it lacks, which have never run."""
    outbox.collect()
    for name, (every, work) in STEPS.items():
        if due.get(name, True) and sweeping.win_step(name, every):
            try:
                work()
            except StoreUnavailableError:
                raise
            except Exception:
                logger.exception("The periodic step %s failed.", name)


def run_all() -> None:
    """Run every step now. A failure is raised only after the others have run."""
    failures = []
    with database.main.kept_open():
        for _, work in STEPS.values():
            try:
                work()
            except Exception as error:
                failures.append(error)
    outbox.finish()
    if failures:
        raise failures[0]
