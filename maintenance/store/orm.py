"""Runs ORM queries with the store's guarantees, for everything that is off the hot path.

In a decorated function, a database error becomes `StoreUnavailableError`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from django.db import Error, connections, transaction

from maintenance.exceptions import StoreUnavailableError
from maintenance.values import describe_error

from . import database
from .dialects import dialect_of
from .session import Session

P = ParamSpec("P")
T = TypeVar("T")


def on_own_connection(function: Callable[P, T]) -> Callable[P, T]:
    """The function's queries commit outside the caller's transaction. It may be run twice."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        def work(session: Session) -> T:
            # The ORM finds a connection by its alias. `connections` is local to the thread.
            projects = database.django_connection()
            connections[projects.alias] = session.connection
            try:
                return function(*args, **kwargs)
            finally:
                connections[projects.alias] = projects

        return database.main.run(work)

    return run


def on_project_connection(function: Callable[P, T]) -> Callable[P, T]:
    """For reads only. They hold up no lease decision, and our timeouts do not cut them short."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise StoreUnavailableError(describe_error(error)) from None

    return run


@contextmanager
def atomic() -> Iterator[None]:
    """A transaction with a decision's timeouts, so that a frozen process keeps no row locked."""
    connection = database.django_connection()
    dialect = dialect_of(connection.vendor)

    def apply_settings(statements: tuple[str, ...]) -> None:
        for sql in statements:
            if sql.startswith("SET") and not connection.savepoint_ids:  # not in a test's atomic()
                with connection.cursor() as cursor:
                    cursor.execute(sql)

    try:
        with transaction.atomic(using=connection.alias):
            apply_settings(dialect.begin)
            yield
    finally:
        apply_settings(dialect.commit)


def now() -> float:
    """The database's clock."""
    connection = database.django_connection()
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {dialect_of(connection.vendor).clock}")
        return float(cursor.fetchone()[0])
