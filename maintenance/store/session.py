"""Plain SQL on one Django connection, in as few round trips as its driver allows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from .dialects import Dialect, dialect_of
from .prepared import SESSION_SETUP, Prepared

T = TypeVar("T")
Row = Any  # a tuple, in the shape that its query gives it


class Statement(NamedTuple):
    sql: str
    params: tuple[Any, ...] = ()


def marks(values: Collection[object]) -> str:
    return ", ".join(["%s"] * len(values))


def _quoting(cursor: Any) -> Callable[[Any], bytes]:
    """psycopg's own quoting. Given the parameters, it would parse each long batch anew."""
    from psycopg.adapt import Transformer

    return Transformer(cursor).as_literal


class Session:
    """Statements are queued, and sent when a result is needed.

    They bypass Django's cursor wrappers, whose query log would hold parked arguments.
    """

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.prepared: Prepared | None = None
        # Through the backend's own hook, in which django-tenants sets the search path.
        self._cursor: Any = connection._cursor().cursor  # type: ignore[attr-defined]
        self._queued: list[Statement] = []
        self._results: dict[Statement, list[Row]] = {}
        self._on_commit: list[Callable[[], object]] = []
        # Only psycopg 3 returns the results of several statements, and only with client binding.
        self.batches = getattr(connection, "Database").__name__ == "psycopg" and (  # noqa: B009
            not connection.settings_dict["OPTIONS"].get("server_side_binding")
        )
        if self.batches:
            self._literal = _quoting(self._cursor)

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.connection.vendor)

    @property
    def clock_query(self) -> Statement:
        return Statement(f"SELECT {self.dialect.clock}")

    def prepare_from_now_on(self) -> None:
        """Use prepared statements, unless a pooler such as PgBouncer shares the server session."""
        if not self.batches:
            return
        ((actual,),) = self.select("SELECT pg_backend_pid()")
        # A pooler announces a made-up process id.
        if actual == self._cursor.connection.info.backend_pid:
            self._queued += map(Statement, SESSION_SETUP)
            self.prepared = Prepared()

    def close(self) -> None:
        with suppress(Error):
            self.connection.close()

    def do(self, work: Callable[["Session"], T]) -> T:
        """One piece of work. Its writes are sent when it returns, and dropped if it raises."""
        try:
            result = work(self)
            self.flush()
            return result
        finally:
            self._queued.clear()
            self._results.clear()

    def write(self, sql: str, *params: object) -> None:
        self._queued.append(Statement(sql, params))

    def on_commit(self, callback: Callable[[], object]) -> None:
        self._on_commit.append(callback)

    def expect(self, *queries: Statement) -> None:
        """Prefetch these queries in the next round trip, if the driver can."""
        if self.batches:
            self._queued += (query for query in queries if query not in self._results)

    def rows(self, query: Statement) -> list[Row]:
        """The query's rows. They are cached until the transaction or the piece of work ends."""
        if query not in self._results:
            if query not in self._queued:
                self._queued.append(query)
            self.flush()
        return self._results[query]

    def forget(self, query: Statement) -> None:
        """Have the query asked again, the next time its rows are wanted."""
        self._results.pop(query, None)

    def select(self, sql: str, *params: object) -> list[Row]:
        return self.rows(Statement(sql, params))

    def changed(self, sql: str, *params: object) -> int:
        """Write now, and say how many rows matched."""
        self.flush()
        self.write(sql, *params)
        return self.flush()

    def now(self) -> float:
        return float(self.rows(self.clock_query)[0][0])

    def insert(self, table: str, rows: Sequence[Mapping[str, object]], suffix: str = "") -> None:
        # SQLite takes 32,766 parameters in one statement.
        for start in range(0, len(rows), 500):
            batch = rows[start : start + 500]
            values = ", ".join([f"({marks(batch[0])})"] * len(batch))
            self.write(
                f"INSERT INTO {table} ({', '.join(batch[0])}) VALUES {values}{suffix}",
                *chain.from_iterable(row.values() for row in batch),
            )

    def upsert(
        self, table: str, key: str, rows: Sequence[Mapping[str, object]], update: Collection[str]
    ) -> None:
        """Insert the rows; where `key` is taken, overwrite just the `update` columns."""
        proposed = self.dialect.proposed
        changes = ", ".join(f"{c} = {proposed.format(column=c)}" for c in update or [key])
        self.insert(table, rows, f" {self.dialect.on_conflict.format(key=key)} {changes}")

    def delete(self, table: str, column: str, values: Collection[object]) -> None:
        if values:
            self.write(f"DELETE FROM {table} WHERE {column} IN ({marks(values)})", *values)

    def flush(self) -> int:
        queued, self._queued = self._queued, []
        if not queued:
            return 0
        with self.connection.wrap_database_errors:
            return self._send(self._cursor, queued)

    def _send(self, cursor: Any, queued: list[Statement]) -> int:
        reads = [n for n, (sql, _) in enumerate(queued) if sql.startswith(("SELECT", "SHOW"))]
        if self.batches:
            values = map(self._literal, chain.from_iterable(params for _, params in queued))
            cursor.execute(";".join(self._texts(cursor, queued)).encode() % tuple(values))
            queued = queued[: reads[-1] + 1] if reads else []
        for position, statement in enumerate(queued):
            if not self.batches:
                cursor.execute(*statement)
            elif position:
                cursor.nextset()
            if position in reads:
                self._results[statement] = list(cursor.fetchall())
        return int(cursor.rowcount)

    def _texts(self, cursor: Any, queued: list[Statement]) -> list[str]:
        prepared = self.prepared
        if prepared is None:
            return [statement.sql for statement in queued]
        definitions: list[str] = []
        texts = [prepared.rewritten(statement.sql, definitions) for statement in queued]
        if definitions:
            cursor.execute(";".join(definitions), [])
        return texts

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self.connection.in_atomic_block:
            begin: tuple[str, ...] = ("SAVEPOINT maintenance",)
            commit: tuple[str, ...] = ("RELEASE SAVEPOINT maintenance",)
            rollback = ("ROLLBACK TO SAVEPOINT maintenance", *commit)
        else:
            begin, commit = self.dialect.begin, self.dialect.commit
            if self.prepared:
                begin = begin[:1]  # SESSION_SETUP has made the settings already.
            rollback = ("ROLLBACK", *commit[1:])
        self._results.clear()
        self._queued += map(Statement, begin)
        try:
            yield
            self._queued += map(Statement, commit)
            self.flush()
            for callback in self._on_commit:
                callback()
        except BaseException:
            started = Statement(begin[-1]) not in self._queued
            self._queued = list(map(Statement, rollback)) if started else []
            with suppress(Error):
                self.flush()
            raise
        finally:
            self._results.clear()
            self._on_commit.clear()
