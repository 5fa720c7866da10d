"""A heartbeat for SQLite that needs no write lock.

A body's long write or VACUUM blocks its own renewals. So a holder also touches a file beside the
database, on the same clock, and a hold lasts until `lease_ttl` after the later of the two.
"""

from contextlib import suppress
from pathlib import Path

from django.db.backends.base.base import BaseDatabaseWrapper

from .session import Session


def path_of(connection: BaseDatabaseWrapper, token: str) -> Path | None:
    if connection.vendor != "sqlite":
        return None
    return Path(f"{connection.settings_dict['NAME']}-hold-{token}")


def alive_until(session: Session, token: str, lease_ttl: float) -> float:
    """Until when the hold lasts by its secondary heartbeat, or 0 if it has none."""
    if path := path_of(session.connection, token):
        with suppress(OSError):
            return path.stat().st_mtime + lease_ttl
    return 0


def remove(session: Session, token: str) -> None:
    if path := path_of(session.connection, token):
        with suppress(OSError):
            path.unlink()
