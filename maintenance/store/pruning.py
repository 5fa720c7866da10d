"""Deletes history older than `KEEP_HISTORY`, a small batch at a time."""

import time
from typing import NamedTuple

from maintenance.conf import config
from maintenance.rules.alerting import RELAPSE_SECONDS
from maintenance.rules.limits import REDELIVERY_SECONDS

from . import database
from .session import Session, marks

BATCH = 1000
#: A worker that has to fork waits for the pass to end.
_SECONDS_PER_PASS = 1
_UNDELIVERED_SECONDS = 3 * 86400


class _Old(NamedTuple):
    table: str
    key: str
    condition: str  # given the moment before which a row is old
    age: float


def prune() -> None:
    stop_at = time.monotonic() + _SECONDS_PER_PASS
    for old in _old_rows(config().keep_history):
        while _delete_batch(old) == BATCH and time.monotonic() < stop_at:
            time.sleep(0.01)  # let lease decisions have the connection


def _old_rows(keep: float) -> list[_Old]:
    """A bad job_state is no history: without it, a task that still fails would look healthy."""
    long_enough = max(keep, REDELIVERY_SECONDS)
    # Time paused does not count towards starvation, for as long as the wait lasts.
    unneeded_pause = (
        "ends_at < %s "
        "AND ends_at < (SELECT COALESCE(MIN(waiting_since), 1e18) FROM maintenance_call) "
        "AND ends_at < (SELECT COALESCE(MIN(refused_since), 1e18) FROM maintenance_jobstate)"
    )
    unused_cursor = "stored_at < %s AND job NOT IN (SELECT SUBSTR(id, 1, 32) FROM maintenance_call)"
    ended_alarm = "told = '' AND COALESCE(good_since, 0) < %s"
    return [
        _Old("maintenance_run", "id", "ended_at < %s", long_enough),
        _Old("maintenance_paststreak", "id", "ended_at < %s", keep),
        _Old("maintenance_action", "id", "done_at < %s", keep),
        _Old("maintenance_pause", "id", unneeded_pause, keep),
        _Old("maintenance_cursor", "job", unused_cursor, long_enough),
        _Old("maintenance_schedule", "name", "timing IS NULL AND arrived_at < %s", long_enough),
        _Old("maintenance_alarm", "task", ended_alarm, RELAPSE_SECONDS),
        _Old("maintenance_notice", "id", "created_at < %s", _UNDELIVERED_SECONDS),
    ]


def _delete_batch(old: _Old) -> int:
    def work(session: Session) -> int:
        before = session.now() - old.age
        rows = f"FROM {old.table} WHERE {old.condition}"
        keys = [key for (key,) in session.select(f"SELECT {old.key} {rows} LIMIT {BATCH}", before)]
        if keys:
            # The condition again: a row may have come back into use since it was read.
            session.changed(f"DELETE {rows} AND {old.key} IN ({marks(keys)})", before, *keys)
        return len(keys)

    return database.main.run(work)
