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
from maintenance.rules.records import Call, Stage
from maintenance.rules.settling import conclude

from . import lines, pulse
from .reading import ContentionError, Reader, opening_queries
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


class Question(NamedTuple):
    """What is known of a decision in advance."""

    call: Call | None = None  # the caller's own
    alone: bool = False  # there is no sign yet that it will meet a waiter
    expected: Collection[Statement] = ()  # queries that it is sure to make
    parcel: Callable[[], Parcel] | None = None  # serializes the call, in case it is parked


_OPEN_QUESTION = Question()


def decide(work: Callable[[Desk], T], question: Question = _OPEN_QUESTION) -> Decided[T]:
    """Commit `work`, which may be run more than once."""
    leases = question.call.lease_set if question.call and question.alone else ()

    def transact(session: Session) -> Decided[T]:
        if leases and not session.dialect.single_writer and _contended.isdisjoint(leases):
            with suppress(ContentionError):
                return _attempt(session, work, question, _latches_of(leases))
        decided = _attempt(session, work, question, _ALL_LATCHES)
        _remember_contention(decided.board)
        return decided

    return lines.main.run(transact)


def _attempt(
    session: Session, work: Callable[[Desk], T], question: Question, latches: tuple[int, ...]
) -> Decided[T]:
    exclusive, call = latches == _ALL_LATCHES, question.call
    lock = Statement(
        f"SELECT turn FROM maintenance_latch WHERE id IN ({', '.join(map(str, latches))}) "
        f"ORDER BY id{session.dialect.row_lock}"
    )
    opening = opening_queries(session, call, exclusive=exclusive) if call and call.leases else ()
    with session.transaction():
        session.expect(lock, session.clock_query, *opening, *question.expected)
        turns = [turn for (turn,) in session.rows(lock)]
        if len(turns) == len(latches):
            reader = Reader(session, exclusive=exclusive, turn=max(turns))
            board = Board(reader, config().slots_of, celery_apps.is_loaded)
            value = work(Desk(board, reader, session))
            conclude(board)
            if not exclusive and _involves_waiting(board):
                raise ContentionError
            _store_message(session, board, question.parcel)
            _keep_turn(session, board, max(turns), latches)
            save(session, board)
    if len(turns) < len(latches):  # first use, or the tables were emptied, as between tests
        with session.transaction():
            rows = [{"id": number, "turn": 0} for number in _ALL_LATCHES]
            session.upsert("maintenance_latch", "id", rows, ())
        return _attempt(session, work, question, latches)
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
