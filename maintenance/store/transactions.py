"""Runs one decision as one transaction: lock, read, apply the rules, write.

Lease names hash to a fixed set of lock rows. A decision that meets nobody locks only the locks
of its own leases, so unrelated tasks commit side by side. One that involves any waiting starts
again with all of them, and so sees and changes the queues and streaks alone. Locks are always
taken in one statement and one order, so decisions cannot deadlock.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from zlib import crc32

from maintenance.celery import apps as celery_apps
from maintenance.conf import config
from maintenance.rules.decision import Decision
from maintenance.rules.records import Call, Stage
from maintenance.rules.settling import conclude

from . import database, secondary_heartbeat
from .reading import ContentionError, Reader, opening_queries
from .session import Session, Statement, marks
from .writing import save

T = TypeVar("T")
_ALL_LOCKS = tuple(range(16))
#: Leases that had waiters when this process last looked. It only saves a doomed first attempt.
_contended: set[str] = set()


class StoredMessage(NamedTuple):
    """A serialized call."""

    serializer: str
    content_type: str
    content_encoding: str
    body: bytes


class Transaction(NamedTuple):
    """What a decision works with."""

    decision: Decision
    reader: Reader
    session: Session


@dataclass(frozen=True, slots=True)
class Decided(Generic[T]):
    """A committed decision. Its decision still has deferrals to announce and an outbox to send."""

    value: T
    decision: Decision


class Hint(NamedTuple):
    """What is known of a decision in advance."""

    call: Call | None = None  # the caller's own
    alone: bool = False  # there is no sign yet that it will meet a waiter
    expected: Collection[Statement] = ()  # queries that it is sure to make
    parcel: Callable[[], StoredMessage] | None = None  # serializes the call, in case it is parked


_NO_HINT = Hint()


def decide(work: Callable[[Transaction], T], hint: Hint = _NO_HINT) -> Decided[T]:
    """Commit `work`, which may be run more than once."""
    leases = hint.call.lease_set if hint.call and hint.alone else ()

    def transact(session: Session) -> Decided[T]:
        if leases and not session.dialect.single_writer and _contended.isdisjoint(leases):
            with suppress(ContentionError):
                return _attempt(session, work, hint, _locks_of(leases))
        decided = _attempt(session, work, hint, _ALL_LOCKS)
        _remember_contention(decided.decision)
        return decided

    return database.main.run(transact)


def _attempt(
    session: Session, work: Callable[[Transaction], T], hint: Hint, locks: tuple[int, ...]
) -> Decided[T]:
    exclusive, call = locks == _ALL_LOCKS, hint.call
    lock = Statement(
        f"SELECT turn FROM maintenance_lock WHERE id IN ({', '.join(map(str, locks))}) "
        f"ORDER BY id{session.dialect.row_lock}"
    )
    opening = opening_queries(session, call, exclusive=exclusive) if call and call.leases else ()
    with session.transaction():
        session.expect(lock, session.clock_query, *opening, *hint.expected)
        turns = [turn for (turn,) in session.rows(lock)]
        if len(turns) == len(locks):
            reader = Reader(session, exclusive=exclusive, turn=max(turns))
            decision = Decision(reader, config().slots_of, celery_apps.is_loaded)
            value = work(Transaction(decision, reader, session))
            conclude(decision)
            if not exclusive and _involves_waiting(decision):
                raise ContentionError
            _store_message(session, decision, hint.parcel)
            _keep_turn(session, decision, max(turns), locks)
            save(session, decision)
    if len(turns) < len(locks):  # first use, or the tables were emptied, as between tests
        with session.transaction():
            rows = [{"id": number, "turn": 0} for number in _ALL_LOCKS]
            session.upsert("maintenance_lock", "id", rows, ())
        return _attempt(session, work, hint, locks)
    for run in decision.runs:
        secondary_heartbeat.remove(session, run.call.token)
    return Decided(value, decision)


def _remember_contention(decision: Decision) -> None:
    if len(_contended) > 1000:
        _contended.clear()
    _contended.difference_update(decision.loaded_leases)
    waiters = (call for call in decision.calls.values() if call.stage != Stage.RUNNING)
    _contended.update(lease for call in waiters for lease in call.leases)


def _locks_of(leases: Collection[str]) -> tuple[int, ...]:
    return tuple(sorted({crc32(lease.encode()) % len(_ALL_LOCKS) for lease in leases}))


def _involves_waiting(decision: Decision) -> bool:
    return bool(decision.deferrals) or any(
        c.stage != Stage.RUNNING for c in decision.calls.values()
    )


def _keep_turn(session: Session, decision: Decision, last: int, locked: tuple[int, ...]) -> None:
    """Raise the locks of every lease that was given a turn, so its next fence is higher."""
    if decision.turn > last:
        leases = [name for c in decision.calls.values() if c.turn > last for name in c.lease_set]
        locks = _locks_of(leases) or locked[:1]
        sql = f"UPDATE maintenance_lock SET turn = %s WHERE id IN ({marks(locks)})"
        session.write(sql, decision.turn, *locks)


def _store_message(
    session: Session, decision: Decision, parcel: Callable[[], StoredMessage] | None
) -> None:
    for call in decision.calls.values():
        stored = decision.stored_calls.get(call.id)
        if parcel and call.has_message and not (stored and stored.has_message):
            session.insert("maintenance_message", [{"call_id": call.id, **parcel()._asdict()}])
