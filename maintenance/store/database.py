"""The connections that lease writes use.

They are Django connections of our own, outside `django.db.connections`. So they commit whatever
the body's transaction does, and Celery does not close them around each task.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import TypeVar

from django.conf import settings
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
        #: Only workers keep the connection open. In other processes nothing would close it.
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
        """Keep the connection open within the block, instead of reconnecting for each use."""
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
                session.close()

    def _attempt(self, work: Callable[[Session], T]) -> T:
        healthy = False
        try:
            if self._session is None:
                self._session = connect(lasting=self.keep_open)
            result = self._session.do(work)
            healthy = True
            return result
        finally:
            if not (healthy and (self.keep_open or self._users)):
                self.close()

    def _abandon(self) -> None:
        # A forked child keeps a reference, since garbage collection would close the parent's
        # connection.
        self._inherited.append(self._session)
        self._session, self._lock = None, threading.RLock()


#: Separate, so that renewals never wait for a decision, and decisions never wait for status.
main, heartbeat, status = Connection(), Connection(), Connection()


def django_connection() -> BaseDatabaseWrapper:
    return connections[database_alias()]


def prefer_immediate_transactions() -> None:
    """In SQLite's default mode, our writes would fail an `atomic()` that reads, then writes."""
    if django_connection().vendor == "sqlite":
        django_connection().settings_dict["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")


def in_test_transaction() -> bool:
    """Whether this thread runs a test whose data a second connection could not see."""
    connection = django_connection()
    blocks = connection.atomic_blocks
    return bool(
        (blocks and getattr(blocks[0], "_from_testcase", False))
        # Django's test cases forbid a database by replacing `cursor` with this class.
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


def connect(*, lasting: bool) -> Session:
    """Open a connection of our own. A `lasting` one is worth preparing statements on."""
    project = django_connection()
    connection = _unpooled_copy(project)
    connection.inc_thread_sharing()
    try:
        session = Session(connection)
        session.do(lambda session: _set_up(session, project))
        if lasting:
            session.do(Session.prepare_from_now_on)
    except BaseException:
        with suppress(Error):
            connection.close()
        raise
    return session


def _unpooled_copy(project: BaseDatabaseWrapper) -> BaseDatabaseWrapper:
    """A wrapper of Django's stock backend, with the parameters that the project's ENGINE gives.

    A pooling ENGINE would spend a slot on us, and hand our session settings to its next user.
    """
    dialect = dialect_of(project.vendor)
    options = {**dialect.default_options, **project.settings_dict["OPTIONS"]}
    for name, value in dialect.forced_options.items():
        if value or name in options:
            options[name] = value
    own_settings = {**project.settings_dict, "AUTOCOMMIT": True, "OPTIONS": options}
    stock = next((c for c in type(project).__mro__ if c.__module__ == dialect.backend), None)
    if stock is None:
        return type(project)(own_settings, project.alias)

    engine = copy(project)
    engine.settings_dict = own_settings
    # Upper-case names, such as MAX_CONNS, are meant for a pool. No driver accepts them.
    params = {k: v for k, v in engine.get_connection_params().items() if not k.isupper()}
    connection: BaseDatabaseWrapper = stock(own_settings, project.alias)
    vars(connection).update(
        get_connection_params=lambda: params,
        # MySQL's backend sets this while it works out the parameters.
        isolation_level=getattr(engine, "isolation_level", None),
    )
    return connection


def _set_up(session: Session, project: BaseDatabaseWrapper) -> None:
    for sql in session.dialect.on_connect:
        session.write(sql)
    # Under django-tenants our tables are in the shared schema, whichever tenant is active.
    schema = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    if schema != "public" and hasattr(project, "set_schema_to_public"):
        session.write("SET search_path = %s", schema)
