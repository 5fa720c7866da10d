"""One pass over whatever has fallen due. Any number of processes may sweep at once."""

from collections.abc import Collection

from maintenance.rules.records import StreakEnd
from maintenance.store import sweeping

from . import apps as celery_apps
from .publisher import follow_up

#: Decisions in one pass, so that a flood of timers cannot keep a sweeper from its other duties.
_BATCHES_PER_PASS = 200


def sweep_calls() -> sweeping.Due:
    """Expire, lapse, grant and wake. Returns what was due at the last look."""
    apps = {celery_apps.name_of(app) for app in celery_apps.loaded()}
    due = sweeping.find_due(apps)
    for _ in range(_BATCHES_PER_PASS):
        if not due.call_ids:
            break
        follow_up(sweeping.visit(due.call_ids))
        due = sweeping.find_due(apps)
    return due


def cancel_calls(call_ids: list[str], how: StreakEnd) -> None:
    for start in range(0, len(call_ids), sweeping.BATCH):
        follow_up(sweeping.cancel(call_ids[start : start + sweeping.BATCH], how))


def cancel_revoked(task_ids: Collection[str]) -> None:
    cancel_calls(sweeping.parked_among(task_ids), StreakEnd.REVOKED)
