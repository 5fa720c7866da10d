"""A heartbeat for SQLite that needs no write lock.

A body's long write or VACUUM blocks its own renewals. So a holder also touches a file beside the
database, on the same clock, and a hold lasts until `lease_ttl` after the later of the two.
"""

from contextlib import suppress
from pathlib import Path

from django.db.backends.base.base import BaseDatabaseWrapper

from maintenance.rules.records import Call


def path_of(connection: BaseDatabaseWrapper, token: str) -> Path | None:
    if connection.vendor != "sqlite":
        return None
    return Path(f"{connection.settings_dict['NAME']}-hold-{token}")


def extend(connection: BaseDatabaseWrapper, call: Call) -> None:
    if path := path_of(connection, call.token):
        with suppress(OSError):
            call.held_until = max(call.held_until or 0, path.stat().st_mtime + call.lease_ttl)


def remove(connection: BaseDatabaseWrapper, token: str) -> None:
    if path := path_of(connection, token):
        with suppress(OSError):
            path.unlink()
