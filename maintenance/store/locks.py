"""The rows that a decision locks, so that it alone sees and changes what it decides about.

Lease names hash to a fixed set of rows, which guard who holds those leases. One more row, the
queue lock, guards the streaks and the waiting calls, apart from those presumed to have started. So
runs that meet no waiter commit side by side, also while another lease is contended.

A decision waits for locks only in its first statement, which takes them in one order. Any that it
turns out to need later are taken only if they are free. So decisions cannot deadlock on them.
"""

from collections.abc import Collection, Iterable
from enum import Enum, auto
from zlib import crc32

from maintenance.rules.calls import Call
from maintenance.rules.stages import Stage

from .session import Session, Statement, marks

_LEASE_LOCKS = 256
_QUEUE_LOCK = -1
_EVERY_LOCK = range(_QUEUE_LOCK, _LEASE_LOCKS)


class Reach(Enum):
    LEASES = auto()  # the caller's own leases
    QUEUE = auto()  # also all that waits
    EVERYTHING = auto()


class TooFewLocksError(Exception):
    """The decision has to start again with a wider reach."""


class Locks:
    def __init__(self, session: Session, reach: Reach, leases: Collection[str]) -> None:
        self._session = session
        if session.dialect.single_writer:  # the transaction itself excludes every other
            reach, self._first = Reach.EVERYTHING, [_QUEUE_LOCK]
        elif reach == Reach.EVERYTHING:
            self._first = list(_EVERY_LOCK)
        else:
            self._first = _ids(leases) if reach == Reach.LEASES else [_QUEUE_LOCK, *_ids(leases)]
        self.reach, self._held = reach, set(self._first)
        #: Any other query may have been prefetched under the first locks alone.
        self._held_for: dict[Statement, list[int]] = {}
        self.statement = self._locking(self._first)

    def counter(self) -> int | None:
        """The highest fence or sequence number given under them. None if rows are missing."""
        rows = self._session.rows(self.statement)
        return max(row[0] for row in rows) if len(rows) == len(self._first) else None

    def store_counter(self, counter: int) -> None:
        """A fence is given only for the caller's own leases, which are among the first locks."""
        sql = f"UPDATE maintenance_lock SET counter = %s WHERE id IN ({marks(self._first)})"
        self._session.write(sql, counter, *self._first)

    def need_queue(self) -> None:
        if self.reach == Reach.LEASES:
            raise TooFewLocksError

    def cover_one_of(self, leases: Iterable[str], query: Statement) -> bool:
        """Whether the query's rows were read under the lock of any of these leases."""
        held = self._held_for.get(query, self._first)
        return self.reach == Reach.EVERYTHING or any(number in held for number in _ids(leases))

    def take(self, leases: Iterable[str], then: Statement) -> None:
        """Have the query `then` read under the locks of these leases, in the same round trip."""
        wanted = set(_ids(leases))
        if self.reach == Reach.EVERYTHING or wanted.issubset(self._held_for.get(then, self._first)):
            return
        self._session.forget(then)
        if ids := sorted(wanted - self._held):
            if not self._session.connection.features.has_select_for_update_skip_locked:
                raise TooFewLocksError
            locking = self._locking(ids, " SKIP LOCKED")
            self._session.expect(locking, then)
            if len(self._session.rows(locking)) < len(ids):
                raise TooFewLocksError
            self._held.update(ids)
        self._held_for[then] = list(self._held)

    def _locking(self, ids: list[int], how: str = "") -> Statement:
        sql = f"SELECT counter FROM maintenance_lock WHERE id IN ({marks(ids)}) ORDER BY id"
        return Statement(f"{sql}{self._session.dialect.row_lock}{how}", tuple(ids))


def needs_queue_lock(call: Call) -> bool:
    return not (call.stage == Stage.RUNNING or call.presumed)


def create_missing(session: Session) -> None:
    """At first use, or after the tables were emptied, as between tests."""
    with session.transaction():
        ((highest,),) = session.select("SELECT COALESCE(MAX(counter), 0) FROM maintenance_lock")
        ids = [_QUEUE_LOCK] if session.dialect.single_writer else _EVERY_LOCK
        session.upsert("maintenance_lock", "id", [{"id": n, "counter": highest} for n in ids], ())


def _ids(leases: Iterable[str]) -> list[int]:
    return sorted({crc32(lease.encode()) % _LEASE_LOCKS for lease in leases})
