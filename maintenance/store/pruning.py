"""Deletes history older than `KEEP_HISTORY`, a small batch at a time."""

import time

from maintenance.conf import config

from . import lines
from .session import Session

_BATCH = 1000
_SECONDS_PER_PASS = 5
#: Runs and cursors also recognise redelivered messages, so they outlast a shorter setting.
_REDELIVERY_SECONDS = 86400

# A bad standing is no history: it stays until a success or `forget`, or the task would look healthy.
_OLD = (
    ("maintenance_run", "id", "ended_at < %s", _REDELIVERY_SECONDS),
    ("maintenance_paststreak", "id", "ended_at < %s", 0),
    ("maintenance_action", "id", "done_at < %s", 0),
    ("maintenance_pause", "id", "ends_at < %s", _REDELIVERY_SECONDS),
    (
        "maintenance_cursor",
        "job",
        "stored_at < %s AND job NOT IN (SELECT SUBSTR(id, 1, 32) FROM maintenance_call)",
        _REDELIVERY_SECONDS,
    ),
)


def prune() -> None:
    stop_at = time.monotonic() + _SECONDS_PER_PASS
    for table, key, is_old, at_least in _OLD:
        age = max(config().keep_history, at_least)
        while _delete_batch(table, key, is_old, age) == _BATCH and time.monotonic() < stop_at:
            time.sleep(0.01)  # let lease decisions have the connection


def _delete_batch(table: str, key: str, is_old: str, age: float) -> int:
    def work(session: Session) -> int:
        sql = f"SELECT {key} FROM {table} WHERE {is_old} LIMIT {_BATCH}"
        keys = [value for (value,) in session.select(sql, session.now() - age)]
        session.delete(table, key, keys)
        session.flush()
        return len(keys)

    return lines.main.run(work)
