"""Runs one decision as one transaction: lock, read, apply the rules, write, then act."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

from django.core.exceptions import ImproperlyConfigured

from maintenance.celery import apps as celery_apps
from maintenance.conf import config
from maintenance.rules import settling
from maintenance.rules.calls import Call
from maintenance.rules.decision import Changes, Decision, Effects
from maintenance.rules.settling import Outcome
from maintenance.rules.stages import Stage

from . import database, hand_overs, restores, secondary_heartbeat
from .locks import Locks, Reach, TooFewLocksError, create_missing
from .reading import Reader, opening_queries
from .session import Session, Statement
from .writing import save

T = TypeVar("T")
#: Leases that had waiters when this process last looked. It only saves a doomed first attempt.
_contended: set[str] = set()


def _no_adapter(effects: Effects) -> None:
    raise ImproperlyConfigured('Add "maintenance" to INSTALLED_APPS.')


#: Sends a decision's wakes and signals. The app sets it at start-up, as the store knows no broker.
carry_out: Callable[[Effects], None] = _no_adapter
_held_back: ContextVar[list[Effects] | None] = ContextVar("maintenance_effects", default=None)


@contextmanager
def effects_held_back() -> Iterator[list[Effects]]:
    """Collect the effects of the block's decisions, for the caller to carry out."""
    collected: list[Effects] = []
    outer = _held_back.set(collected)
    try:
        yield collected
    finally:
        _held_back.reset(outer)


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
    woken: bool = False  # its call probably has a grant, and so moves no other


def decide(
    event: Callable[[Transaction], T],
    hint: Hint = Hint(),  # noqa: B008
    *,
    reach: Reach = Reach.QUEUE,
    message: Callable[[], StoredMessage] | None = None,
    committed: Callable[[T], object] | None = None,
    effects_to: Callable[[Effects], object] | None = None,
    on: database.Connection = database.main,
) -> T:
    """Commit `event`, which may be run more than once, and carry out its effects.

    `message` is stored if the decision parks a call that has none. `committed` runs before the
    effects, which can be slow. `effects_to` takes them over, for the code that carries them out.
    """
    leases = (hint.call.lease_set or (hint.call.task,)) if hint.call else ()
    alone = hint.alone and leases and (hint.woken or _contended.isdisjoint(leases))

    def transact(session: Session) -> Outcome[T]:
        if restores.check_periodically(session):
            everything = Locks(session, Reach.EVERYTHING, ())
            quarantine = _attempt(session, lambda tx: restores.quarantine(*tx), Hint(), everything)
            earlier.append(quarantine.effects)
        for narrow in (Reach.LEASES, Reach.QUEUE) if alone else (reach,):
            with suppress(TooFewLocksError):
                return _attempt(session, event, hint, Locks(session, narrow, leases), message)
        return _attempt(session, event, hint, Locks(session, Reach.EVERYTHING, ()), message)

    earlier: list[Effects] = []
    outcome = on.run(transact)
    if committed:
        committed(outcome.value)
    if effects_to is None and (collected := _held_back.get()) is not None:
        effects_to = collected.append
    for effects in (*earlier, outcome.effects):
        if effects.outbox or effects.deferrals:
            (effects_to or carry_out)(effects)
    unconfirmed = isinstance(outcome.effects, hand_overs.HandOver)
    if unconfirmed and not database.main.run(
        partial(hand_overs.is_on_disk, changes=outcome.changes)
    ):
        return decide(event, hint, message=message)
    return outcome.value


def _attempt(
    session: Session,
    event: Callable[[Transaction], T],
    hint: Hint,
    locks: Locks,
    message: Callable[[], StoredMessage] | None = None,
) -> Outcome[T]:
    call, contended = hint.call, locks.reach != Reach.LEASES
    opening = []
    if call and call.leases:
        opening = opening_queries(session, call, contended=contended, woken=hint.woken)
    with session.transaction():
        session.expect(locks.statement, session.clock_query, *opening, *hint.expected)
        if (counter := locks.counter()) is not None:
            reader = Reader(session, locks, counter)
            outcome = settling.decide(
                lambda decision: event(Transaction(decision, reader, session)),
                *(reader, config().slots_of, celery_apps.is_loaded, config().rate_of),
            )
            if _involves_waiting(outcome):
                locks.need_queue()
            _store_message(session, outcome.changes, message)
            if outcome.changes.counter > counter:
                locks.store_counter(outcome.changes.counter)
            save(session, outcome.changes)
            if call and call.stage == Stage.RUNNING:
                effects = hand_overs.hasten(session, outcome.changes, outcome.effects)
                outcome = outcome._replace(effects=effects)
    if counter is None:
        create_missing(session)
        return _attempt(session, event, hint, locks, message)
    for run in outcome.changes.runs:
        secondary_heartbeat.remove(session, run.call.token)
    if contended and call:
        _remember_contention(call.lease_set, reader.met_waiters or _involves_waiting(outcome))
    return outcome


def _remember_contention(leases: Collection[str], contended: bool) -> None:
    if len(_contended) > 1000:
        _contended.clear()
    if contended:
        _contended.update(leases)
    else:
        _contended.difference_update(leases)


def _involves_waiting(outcome: Outcome[T]) -> bool:
    calls = (after for _, after in outcome.changes.calls if after)
    return bool(outcome.effects.deferrals) or any(c.stage != Stage.RUNNING for c in calls)


def _store_message(
    session: Session, changes: Changes, message: Callable[[], StoredMessage] | None
) -> None:
    for before, after in changes.calls:
        if message and after and after.has_message and not (before and before.has_message):
            session.insert("maintenance_message", [{"call_id": after.id, **message()._asdict()}])
