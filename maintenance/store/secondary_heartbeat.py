"""Shows that a holder is alive while its renewals are blocked, without writing to any table.

On SQLite a body's long write or VACUUM blocks renewals, so the holder touches a file beside the
database. On MySQL a dump's table locks block them, so the holder keeps a named lock on a connection
that the server closes after `lease_ttl` of silence. PostgreSQL needs neither.
"""

from collections.abc import Set
from contextlib import suppress
from math import ceil
from pathlib import Path

from django.db import Error

from . import database
from .session import Session

#: A named lock does not tell when it will lapse, so its hold is looked at again this soon.
_RECHECK_SECONDS = 1


def is_supported() -> bool:
    return database.django_connection().vendor in ("sqlite", "mysql")


def alive_until(session: Session, token: str, lease_ttl: float) -> float:
    """Until when the hold lasts by its secondary heartbeat, or 0 if it has none."""
    if session.connection.vendor == "sqlite":
        with suppress(OSError):
            return _file(token).stat().st_mtime + lease_ttl
    elif session.connection.vendor == "mysql":
        ((owner,),) = session.select("SELECT IS_USED_LOCK(%s)", _lock_name(token))
        if owner is not None:
            return session.now() + _RECHECK_SECONDS
    return 0


def remove(session: Session, token: str) -> None:
    """Delete the file that a dead holder may have left. A named lock ends with its connection."""
    if session.connection.vendor == "sqlite":
        _unlink(token)


class SecondaryHeartbeat:
    """Serves all the holds of one process that have this `lease_ttl`."""

    def __init__(self, lease_ttl: float) -> None:
        self._lease_ttl = lease_ttl
        self._tokens: Set[str] = set()
        self._session: Session | None = None

    def beat(self, tokens: Set[str]) -> bool:
        """Keep exactly these holds alive. After False, earlier beats no longer count either."""
        try:
            if database.django_connection().vendor == "sqlite":
                self._touch_files(tokens)
            elif not (tokens and self._keep_named_locks(tokens)):
                self._disconnect()
                return False
        except (Error, OSError):
            self._disconnect()
            return False
        self._tokens = tokens
        return True

    def _touch_files(self, tokens: Set[str]) -> None:
        for token in self._tokens - tokens:
            _unlink(token)
        for token in tokens:
            _file(token).touch()

    def _keep_named_locks(self, tokens: Set[str]) -> bool:
        # A named lock exists on one server only. It proves nothing on a Galera node, or on a
        # primary that has been demoted, because waiters may be deciding on another server.
        if self._session is None:
            self._session = database.connect(lasting=False)
            self._session.write("SET SESSION wait_timeout = %s", ceil(self._lease_ttl))
            if self._session.select("SHOW VARIABLES LIKE 'wsrep_on'") == [("wsrep_on", "ON")]:
                return False

        def work(session: Session) -> bool:
            for token in self._tokens - tokens:
                session.write("DO RELEASE_LOCK(%s)", _lock_name(token))
            return session.select("SELECT @@read_only")[0][0] in (0, "OFF") and all(
                session.select("SELECT GET_LOCK(%s, 0)", _lock_name(token))[0][0]
                for token in tokens - self._tokens
            )

        return self._session.do(work)

    def _disconnect(self) -> None:
        session, self._session, self._tokens = self._session, None, set()
        if session:
            session.close()


def _lock_name(token: str) -> str:
    return f"maintenance-hold-{token}"


def _file(token: str) -> Path:
    return Path(f"{database.django_connection().settings_dict['NAME']}-hold-{token}")


def _unlink(token: str) -> None:
    with suppress(OSError):
        _file(token).unlink()
