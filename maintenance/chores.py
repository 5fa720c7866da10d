"""Work that one sweeper does for all of them, now and then."""

import logging
from collections.abc import Callable, Mapping

from . import schedules
from .exceptions import StoreUnavailableError
from .store import pruning, upkeep

logger = logging.getLogger("maintenance")

#: By name: the seconds between two runs, and the work.
CHORES: dict[str, tuple[float, Callable[[], object]]] = {
    "schedules": (10, schedules.reconcile),
    "prune": (60, pruning.prune),
}


def run_due(due: Mapping[str, bool]) -> None:
    """`due` says which are. A chore that it does not list has never run."""
    for name, (every, work) in CHORES.items():
        if due.get(name, True) and upkeep.win_chore(name, every):
            try:
                work()
            except StoreUnavailableError:
                raise
            except Exception:
                logger.exception("The %s chore failed.", name)


def run_all() -> None:
    for _, work in CHORES.values():
        work()
