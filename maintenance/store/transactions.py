"""Runs one decision as one transaction: lock, read, apply the rules, write, then act.

Lease names hash to a fixed set of lock rows. A decision that meets no waiter takes only the locks
of its own leases, so unrelated tasks commit side by side. One that involves any waiting starts
again with all of them, and so sees and changes the queues and streaks alone. Locks are always
taken in one statement and one order, so decisions cannot deadlock.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, TypeVar
from zlib import crc32

from django.core.exceptions import ImproperlyConfigured

from maintenance.celery import apps as celery_apps
from maintenance.conf import config
from maintenance.rules import settling
from maintenance.rules.calls import Call
from maintenance.rules.decision import Changes, Decision, Effects
from maintenance.rules.settling import Outcome
from maintenance.rules.stages import Stage

from . import database, restores, secondary_heartbeat
from .reading import ContentionError, Reader, opening_queries
from .session import Session, Statement, marks
from .writing import save

T = TypeVar("T")
_ALL_LOCKS = tuple(range(16))
#: Leases that had waiters when this process last looked. It only saves a doomed first attempt.
_contended: set[str] = set()


def _no_adapter(effects: Effects) -> None:
    raise ImproperlyConfigured('Add "maintenance" to INSTALLED_APPS.')


#: Sends a decision's wakes and signals. The app sets it at start-up, as the store knows no broker.
carry_out: Callable[[Effects], None] = _no_adapter


class StoredMessage(NamedTuple):
    content_type: str
    content_encoding: str
    body: bytes
    metadata: str


class Transaction(NamedTuple):
    """What an event works with: the rules' decision, and the database for anything beside it."""

    decision: Decision
    reader: Reader
    session: Session


class Hint(NamedTuple):
    """What is known of a decision in advance. It saves round trips, and changes no result."""

    call: Call | None = None  # the caller's own
    alone: bool = False  # there is no sign yet that it will meet a waiter
    expected: Collection[Statement] = ()  # queries that it is sure to make


def decide(
    event: Callable[[Transaction], T],
    hint: Hint = Hint(),  # noqa: B008
    *,
    message: Callable[[], StoredMessage] | None = None,
    committed: Callable[[T], object] | None = None,
    effects_to: Callable[[Effects], object] | None = None,
) -> T:
    """Commit `event`, which may be run more than once, and carry out its effects.

    `message` is stored if the decision parks a call that has none. `committed` runs before the
    effects, which can be slow. `effects_to` takes them over, for the code that carries them out.
    """
    leases = hint.call.lease_set if hint.call and hint.alone else ()

    def transact(session: Session) -> Outcome[T]:
        if restores.look_now_and_then(session):
            quarantine = _attempt(session, lambda tx: restores.quarantine(*tx), Hint(), _ALL_LOCKS)
            earlier.append(quarantine.effects)
        if leases and not session.dialect.single_writer and _contended.isdisjoint(leases):
            with suppress(ContentionError):
                return _attempt(session, event, hint, _locks_of(leases), message)
        return _attempt(session, event, hint, _ALL_LOCKS, message)

    earlier: list[Effects] = []
    outcome = database.main.run(transact)
    if committed:
        committed(outcome.value)
    for effects in (*earlier, outcome.effects):
        if effects.outbox or effects.deferrals:
            (effects_to or carry_out)(effects)
    return outcome.value


def _attempt(
    session: Session,
    event: Callable[[Transaction], T],
    hint: Hint,
    locks: tuple[int, ...],
    message: Callable[[], StoredMessage] | None = None,
) -> Outcome[T]:
    exclusive, call = locks == _ALL_LOCKS, hint.call
    lock = Statement(
        f"SELECT counter FROM maintenance_lock WHERE id IN ({', '.join(map(str, locks))}) "
        f"ORDER BY id{session.dialect.row_lock}"
    )
    opening = opening_queries(session, call, exclusive=exclusive) if call and call.leases else ()
    with session.transaction():
        session.expect(lock, session.clock_query, *opening, *hint.expected)
        counters = [counter for (counter,) in session.rows(lock)]
        if len(counters) == len(locks):
            reader = Reader(session, exclusive=exclusive, counter=max(counters))
            outcome = settling.decide(
                lambda decision: event(Transaction(decision, reader, session)),
                *(reader, config().slots_of, celery_apps.is_loaded),
            )
            if not exclusive and _involves_waiting(outcome):
                raise ContentionError
            _store_message(session, outcome.changes, message)
            if outcome.changes.counter > max(counters):
                _store_counter(session, outcome.changes, locks)
            save(session, outcome.changes)
    if len(counters) < len(locks):  # first use, or the tables were emptied, as between tests
        with session.transaction():
            rows = [{"id": number, "counter": 0} for number in _ALL_LOCKS]
            session.upsert("maintenance_lock", "id", rows, ())
        return _attempt(session, event, hint, locks, message)
    for run in outcome.changes.runs:
        secondary_heartbeat.remove(session, run.call.token)
    if exclusive and call:
        _remember_contention(call.lease_set, reader.met_waiters or _involves_waiting(outcome))
    return outcome


def _remember_contention(leases: Collection[str], contended: bool) -> None:
    if len(_contended) > 1000:
        _contended.clear()
    if contended:
        _contended.update(leases)
    else:
        _contended.difference_update(leases)


def _locks_of(leases: Collection[str]) -> tuple[int, ...]:
    return tuple(sorted({crc32(lease.encode()) % len(_ALL_LOCKS) for lease in leases}))


def _involves_waiting(outcome: Outcome[T]) -> bool:
    calls = (after for _, after in outcome.changes.calls if after)
    return bool(outcome.effects.deferrals) or any(c.stage != Stage.RUNNING for c in calls)


def _store_counter(session: Session, changes: Changes, locked: tuple[int, ...]) -> None:
    """Raise the counter of every lease that may have had a number, so its next is higher."""
    leases = [name for _, after in changes.calls if after for name in after.lease_set]
    locks = _locks_of(leases) or locked[:1]
    sql = f"UPDATE maintenance_lock SET counter = %s WHERE id IN ({marks(locks)})"
    session.write(sql, changes.counter, *locks)


def _store_message(
    session: Session, changes: Changes, message: Callable[[], StoredMessage] | None
) -> None:
    for before, after in changes.calls:
        if message and after and after.has_message and not (before and before.has_message):
            session.insert("maintenance_message", [{"call_id": after.id, **message()._asdict()}])
