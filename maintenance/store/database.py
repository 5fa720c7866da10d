"""The connections that lease writes use.

They are Django connections of our own, outside `django.db.connections`. So they commit whatever
the body's transaction does, and Celery does not close them around each task.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from django.db import DataError, Error, IntegrityError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from maintenance.conf import database_alias
from maintenance.exceptions import StoreUnavailableError
from maintenance.values import describe_error, first_line

from .dialects import dialect_of
from .session import Row, Session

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
                # Worth a second try: a kept connection may have died while idle, and a duplicate
                # key may be a row that another process has just written.
                with suppress(IntegrityError if self._session is None else Error):
                    return self._attempt(work)
                return self._attempt(work)
        except (DataError, IntegrityError) as error:  # no outage: trying again would never help
            raise ValueError(f"The lease database refuses a value: {first_line(error)}") from None
        except Error as error:
            raise StoreUnavailableError(describe_error(error)) from None

    def select(self, sql: str, *params: object) -> list[Row]:
        return self.run(lambda session: session.select(sql, *params))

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


#: Separate, so that renewals never wait for a decision, nor decisions for status or watched runs.
main, heartbeat, status, watching = Connection(), Connection(), Connection(), Connection()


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
    dialect = dialect_of(project.vendor)
    options = {**dialect.default_options, **project.settings_dict["OPTIONS"]}
    for name, value in dialect.forced_options.items():
        if value or name in options:
            options[name] = value
    own = {**project.settings_dict, "AUTOCOMMIT": True, "OPTIONS": options}
    engine = load_backend(own["ENGINE"]).DatabaseWrapper(own, project.alias)
    connection = _without_pool(engine)
    connection.inc_thread_sharing()

    def set_up(session: Session) -> None:
        for sql in dialect.on_connect:
            session.write(sql)
        # Under django-tenants our tables are in the shared schema, whichever tenant is active.
        if _has_tenants(engine) and engine.schema_name != "public":
            session.write("SET search_path = %s", engine.schema_name)
        if lasting:
            session.prepare_from_now_on()

    try:
        session = Session(connection)
        session.do(set_up)
    except BaseException:
        with suppress(Error):
            connection.close()
        raise
    return session


def bypass_pools_in_this_thread() -> None:
    """For our background threads, which use the ORM in a worker's main process.

    A connection that they left in a pool would be shared by every process forked afterwards.
    """
    for engine in connections.all():
        stock = _stock_backend(engine)
        may_pool = stock and type(engine).get_new_connection is not stock.get_new_connection
        # Code that runs in these threads may need django-tenants' wrapper.
        if may_pool and not _has_tenants(engine):
            connections[engine.alias] = _without_pool(engine)


def _without_pool(engine: BaseDatabaseWrapper) -> BaseDatabaseWrapper:
    """A wrapper of Django's stock backend that connects with the parameters that `engine` gives.

    A pooling ENGINE would spend a slot on us, and hand our session settings to its next user.
    """
    stock = _stock_backend(engine)
    if stock is None:
        return engine
    connection = stock(engine.settings_dict, engine.alias)

    def get_connection_params() -> dict[str, Any]:
        params = engine.get_connection_params()
        # MySQL's backend sets this attribute while it works out the parameters.
        vars(connection)["isolation_level"] = getattr(engine, "isolation_level", None)
        # Upper-case names, such as MAX_CONNS, are meant for a pool. No driver accepts them.
        return {name: value for name, value in params.items() if not name.isupper()}

    vars(connection)["get_connection_params"] = get_connection_params
    return connection


def _stock_backend(engine: BaseDatabaseWrapper) -> type[BaseDatabaseWrapper] | None:
    modules = ("django.db.backends.postgresql.base", "django.db.backends.mysql.base")
    return next((base for base in type(engine).__mro__ if base.__module__ in modules), None)


def _has_tenants(engine: BaseDatabaseWrapper) -> bool:
    return hasattr(engine, "set_schema_to_public")
