"""Runs one decision as one transaction: lock, read, apply the rules, write.

Lease names hash to a fixed set of latch rows. A decision that meets nobody locks only the latches
of its own leases, so unrelated tasks commit side by side. One that involves any waiting starts
again with all of them, and so sees and changes the queues and streaks alone. Latches are always
taken in one statement and one order, so decisions cannot deadlock.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from zlib import crc32

from maintenance import celery_apps
from maintenance.conf import config
from maintenance.rules.board import Board
from maintenance.rules.records import Stage
from maintenance.rules.settling import conclude

from . import lines, pulse
from .reading import ContentionError, Reader, clock_query
from .session import Session, Statement, marks
from .writing import save

T = TypeVar("T")
_ALL_LATCHES = tuple(range(16))
#: Leases that had waiters when this process last looked. It only saves a doomed first attempt.
_contended: set[str] = set()


class Parcel(NamedTuple):
    """A serialized call."""

    serializer: str
    content_type: str
    content_encoding: str
    body: bytes


class Desk(NamedTuple):
    """What a decision works with."""

    board: Board
    reader: Reader
    session: Session


@dataclass(frozen=True, slots=True)
class Decided(Generic[T]):
    """A committed decision. Its board still has deferrals to announce and an outbox to send."""

    value: T
    board: Board


def decide(
    work: Callable[[Desk], T],
    *,
    leases: Collection[str] | None = None,
    expected: Collection[Statement] = (),
    parcel: Callable[[], Parcel] | None = None,
) -> Decided[T]:
    """Commit `work`, which may be run more than once.

    `leases` are those it concerns if it hopes to meet nobody, `expected` the queries it is sure to
    make, and `parcel` serializes the caller's own call in case that is parked.
    """

    def transact(session: Session) -> Decided[T]:
        if leases and not session.dialect.single_writer and _contended.isdisjoint(leases):
            with suppress(ContentionError):
                return _attempt(session, work, _latches_of(leases), expected, parcel)
        decided = _attempt(session, work, _ALL_LATCHES, expected, parcel)
        _remember_contention(decided.board)
        return decided

    return lines.main.run(transact)


def _attempt(
    session: Session,
    work: Callable[[Desk], T],
    latches: tuple[int, ...],
    expected: Collection[Statement],
    parcel: Callable[[], Parcel] | None,
) -> Decided[T]:
    exclusive = latches == _ALL_LATCHES
    lock = Statement(
        f"SELECT turn FROM maintenance_latch WHERE id IN ({', '.join(map(str, latches))}) "
        f"ORDER BY id{session.dialect.row_lock}"
    )
    while True:
        with session.transaction():
            session.expect(lock, clock_query(session), *expected)
            turns = [turn for (turn,) in session.rows(lock)]
            if len(turns) == len(latches):
                reader = Reader(session, exclusive=exclusive, turn=max(turns))
                board = Board(reader, config().slots_of, celery_apps.is_loaded)
                value = work(Desk(board, reader, session))
                conclude(board)
                if not exclusive and _involves_waiting(board):
                    raise ContentionError
                _store_message(session, board, parcel)
                _keep_turn(session, board, max(turns), latches)
                save(session, board)
                break
        # First use, or the tables were emptied, as between tests.
        with session.transaction():
            session.upsert(
                "maintenance_latch", "id", [{"id": n, "turn": 0} for n in _ALL_LATCHES], ()
            )
    for run in board.runs:
        pulse.remove(session.connection, run.call.token)
    return Decided(value, board)


def _remember_contention(board: Board) -> None:
    if len(_contended) > 1000:
        _contended.clear()
    _contended.difference_update(board.loaded_leases)
    waiters = (call for call in board.calls.values() if call.stage != Stage.RUNNING)
    _contended.update(lease for call in waiters for lease in call.leases)


def _latches_of(leases: Collection[str]) -> tuple[int, ...]:
    return tuple(sorted({crc32(lease.encode()) % len(_ALL_LATCHES) for lease in leases}))


def _involves_waiting(board: Board) -> bool:
    return bool(board.deferrals) or any(c.stage != Stage.RUNNING for c in board.calls.values())


def _keep_turn(session: Session, board: Board, last: int, locked: tuple[int, ...]) -> None:
    """Raise the latches of every lease that was given a turn, so its next fence is higher."""
    if board.turn > last:
        leases = [name for c in board.calls.values() if c.turn > last for name in c.lease_set]
        latches = _latches_of(leases) or locked[:1]
        sql = f"UPDATE maintenance_latch SET turn = %s WHERE id IN ({marks(latches)})"
        session.write(sql, board.turn, *latches)


def _store_message(session: Session, board: Board, parcel: Callable[[], Parcel] | None) -> None:
    for call in board.calls.values():
        stored = board.stored_calls.get(call.id)
        if parcel and call.has_message and not (stored and stored.has_message):
            session.insert("maintenance_message", [{"call_id": call.id, **parcel()._asdict()}])
