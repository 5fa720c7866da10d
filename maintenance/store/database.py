"""The connections that lease writes use.

They are Django connections of our own, outside `django.db.connections`. So they commit whatever
the body's transaction does, and Celery does not close them around each task.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from maintenance.conf import database_alias
from maintenance.exceptions import StoreUnavailableError
from maintenance.values import first_line

from .dialects import dialect_of
from .session import Session

T = TypeVar("T")


class Connection:
    """One connection, used by one thread at a time."""

    def __init__(self) -> None:
        #: Only workers keep it open: anywhere else nothing would come back to close it.
        self.keep_open = False
        self._users = 0
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._inherited: list[Session | None] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def run(self, work: Callable[[Session], T], *, borrow: bool = False) -> T:
        """Do `work`, which must be safe to repeat. `borrow` uses the thread's Django connection."""
        try:
            if borrow or in_test_transaction():
                return Session(django_connection()).do(work)
            with self._lock:
                if self._session is not None:
                    # A kept connection may have died while idle; that is worth a second try.
                    with suppress(Error):
                        return self._attempt(work)
                return self._attempt(work)
        except Error as error:
            raise StoreUnavailableError(f"{type(error).__name__}: {first_line(error)}") from None

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Spare a block that uses the line again and again from reconnecting each time."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not (self._users or self.keep_open):
                    self.close()

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
            if session is not None:
                with suppress(Error):
                    session.connection.close()

    def _attempt(self, work: Callable[[Session], T]) -> T:
        healthy = False
        try:
            if self._session is None:
                self._session = _connect(lasting=self.keep_open)
            result = self._session.do(work)
            healthy = True
            return result
        finally:
            if not (healthy and (self.keep_open or self._users)):
                self.close()

    def _abandon(self) -> None:
        # Closing the parent's connection, even by garbage collection, would end its session.
        self._inherited.append(self._session)
        self._session, self._lock = None, threading.RLock()


#: For decisions; for renewals, which must not queue behind them; and for status, which must not
#: hold them up.
main, heartbeat, status = Connection(), Connection(), Connection()


def django_connection() -> BaseDatabaseWrapper:
    return connections[database_alias()]


def prefer_immediate_transactions() -> None:
    """In SQLite's default mode, a lease write fails an `atomic()` block that has only read yet."""
    if django_connection().vendor == "sqlite":
        django_connection().settings_dict["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")


def in_test_transaction() -> bool:
    """Whether a second connection would see another world than this thread's test does."""
    connection = django_connection()
    blocks = connection.atomic_blocks
    return bool(
        (blocks and getattr(blocks[0], "_from_testcase", False))
        # How Django's test cases forbid a database. Profilers wrap `cursor` too.
        or type(connection.cursor).__name__ == "_DatabaseFailure"
        or (connection.vendor == "sqlite" and connection.is_in_memory_db())  # type: ignore[attr-defined]
    )


def open_transaction() -> BaseDatabaseWrapper | None:
    """A connection of this thread that is inside `atomic()`. A test case's own does not count."""
    for connection in connections.all(initialized_only=True):
        blocks = connection.atomic_blocks
        if blocks and not getattr(blocks[-1], "_from_testcase", False):
            return connection
    return None


def _connect(*, lasting: bool) -> Session:
    connection: BaseDatabaseWrapper = connections.create_connection(database_alias())
    dialect = dialect_of(connection.vendor)
    project = connection.settings_dict
    options = {**dialect.default_options, **project["OPTIONS"]}
    for name, value in dialect.forced_options.items():
        if value or name in options:
            options[name] = value
    connection.settings_dict = {**project, "AUTOCOMMIT": True, "OPTIONS": options}
    connection.inc_thread_sharing()
    try:
        session = Session(connection)
        for sql in dialect.on_connect:
            session.write(sql)
        session.flush()
        if lasting:
            session.prepare_from_now_on()
    except BaseException:
        with suppress(Error):
            connection.close()
        raise
    return session
