"""A call's own dealings with the store, from its arrival to its end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from maintenance.conf import config
from maintenance.rules import arrivals, endings, streaks
from maintenance.rules.arrivals import Arrival, Verdict
from maintenance.rules.decision import copy_of
from maintenance.rules.endings import Ending
from maintenance.rules.queue import successor
from maintenance.rules.records import Call, Kind, Result, Stage
from maintenance.rules.spec import Spec

from . import database, registry, secondary_heartbeat
from .reading import Reader, calls_query, claims_query, pauses_query, results_query, twins_query
from .rows import call_from
from .session import Session
from .transactions import Decided, Hint, StoredMessage, Transaction, decide

_OWN_HOLD = f"id = %s AND token = %s AND stage = '{Stage.RUNNING}'"


@dataclass(frozen=True, slots=True)
class CursorChange:
    """What a run's end does to its cursor."""

    unsaved: str | None = None
    exists: bool = False


class Finished(NamedTuple):
    result: str  # as it is on record: `lost` if the hold was no longer ours
    lives_on: bool  # the call is parked, or has been run again


class Rivals(NamedTuple):
    paused: bool
    successor: str | None


def arrive(
    arrival: Arrival, *, spec: Spec | None = None, parcel: Callable[[], StoredMessage] | None = None
) -> Decided[Verdict]:
    """`spec` is for a name that no worker will have registered."""
    call = arrival.call

    def work(tx: Transaction) -> Verdict:
        if call.schedule and arrival.woken_at is None:
            row = {"name": call.schedule, "task": call.task, "arrived_at": tx.decision.now}
            tx.session.upsert("maintenance_schedule", "name", [row], ["task", "arrived_at"])
        verdict = arrivals.arrive(tx.decision, arrival)
        if spec and call.id not in tx.decision.stored_calls:
            registry.write(tx.session, spec, tx.decision.now)
        return verdict

    woken = arrival.woken_at is not None
    expected = [] if woken or call.kind == Kind.INLINE else [results_query(call.id)]
    if call.twin and not woken:
        expected.append(twins_query(call.twin_keys))
    return decide(work, Hint(call, not woken, expected, parcel))


def finish(
    call: Call,
    ending: Ending,
    spec: Spec,
    cursor: CursorChange,
    parcel: Callable[[], StoredMessage] | None = None,
) -> Decided[Finished]:
    def work(tx: Transaction) -> Finished:
        decision = tx.decision
        decision.load(call.leases)
        held = decision.call(call.id)
        if held is None or held.stage != Stage.RUNNING or held.token != call.token:
            if held and held.in_streak and ending.result in (Result.YIELDED, Result.DEFERRED):
                streaks.recall(decision, held, call.token)
            results = {run.fence: run.result for run in tx.reader.results(call.id)}
            lives_on = held is not None or max(results, default=0) > call.turn
            return Finished(results.get(call.turn, Result.LOST), lives_on)
        _end_run(tx, held, ending, spec)
        if ending.result in (Result.SUCCEEDED, Result.FAILED, Result.IGNORED):
            tx.session.delete("maintenance_cursor", "job", [call.job] if cursor.exists else [])
        elif cursor.unsaved is not None:
            _write_cursor(tx.session, call, cursor.unsaved, decision.now)
        return Finished(ending.result, call.id in decision.calls)

    return decide(work, Hint(call, call.deferred_since is None, parcel=parcel))


def record(
    call: Call, ending: Ending, spec: Spec, seconds: float = 0, unpark: str | None = None
) -> Decided[None]:
    """Put on record a run that took no lease of its own."""

    def work(tx: Transaction) -> None:
        if unpark and (parked := tx.decision.call(unpark)) and parked.in_streak:
            tx.decision.remove(parked)
        run = copy_of(call)
        run.stage, run.started_at = Stage.RUNNING, tx.decision.now - seconds
        run.outer_leases = run.lease_set
        _end_run(tx, run, ending, spec)

    return decide(work, Hint(call, alone=True))


def give_up(call: Call) -> Decided[None]:
    def work(tx: Transaction) -> None:
        if waiting := tx.decision.call(call.id):
            arrivals.give_up(tx.decision, waiting)

    return decide(work)


def allow_wake(call: Call) -> Decided[None]:
    """The call's DEFERRED state is written, so a wake can no longer overtake it."""

    def work(tx: Transaction) -> None:
        if parked := tx.decision.call(call.id):
            parked.quiet_until = None
            if parked.wake_at is not None and not parked.wakes:
                parked.wake_at = tx.decision.now

    return decide(work, Hint(expected=[calls_query([call.id])]))


def is_granted(call: Call) -> bool:
    sql = f"SELECT 1 FROM maintenance_call WHERE id = %s AND stage = '{Stage.GRANTED}'"
    return bool(database.main.run(lambda session: session.select(sql, call.id)))


def live_hold(call_id: str, token: str) -> Call | None:
    def read(session: Session) -> Call | None:
        for call in map(call_from, session.rows(calls_query([call_id]))):
            if call.stage == Stage.RUNNING and call.token == token:
                alive = secondary_heartbeat.alive_until(session, call.token, call.lease_ttl)
                call.held_until = max(call.held_until or 0, alive)
                return None if call.hold_expired(session.now()) else call
        return None

    return database.main.run(read)


def renew(call: Call) -> bool:
    """Extend the hold if it is still ours. One statement and no lock: nothing can stall it."""
    return database.heartbeat.run(lambda session: _extend(session, call))


def checkpoint(call: Call, cursor: str | None) -> bool:
    """Store the cursor and renew, if the hold is still ours."""

    def write(session: Session) -> bool:
        with session.transaction():
            ours = _extend(session, call, f", checkpoint_at = {session.dialect.clock}")
            if ours and cursor is not None:
                _write_cursor(session, call, cursor, session.now())
        return ours

    # On SQLite a second connection could not commit while the body iterates over a query.
    return database.main.run(write, borrow=database.django_connection().vendor == "sqlite")


def read_cursor(call: Call) -> str | None:
    sql = "SELECT value FROM maintenance_cursor WHERE job = %s"
    borrow = database.django_connection().vendor == "sqlite"
    rows = database.main.run(lambda session: session.select(sql, call.job), borrow=borrow)
    return str(rows[0][0]) if rows else None


def rivals(call: Call, *, slice_used: bool) -> Rivals:
    """Whether a running call has cause to step aside. A glance: it takes no lock."""

    def read(session: Session) -> Rivals:
        session.expect(session.clock_query, pauses_query(session))
        reader = Reader(session, exclusive=False)
        now, pauses = reader.now(), reader.pauses()
        paused = any(pause.covers(call.task, call.leases) for pause in pauses)
        if not slice_used:
            return Rivals(paused, None)
        claims = {c.id: c for c in map(call_from, session.rows(claims_query(call.leases)))}
        return Rivals(paused, successor(call, claims.values(), config().slots_of, pauses, now))

    return database.main.run(read)


def _end_run(tx: Transaction, call: Call, ending: Ending, spec: Spec) -> None:
    succeeded = ending.result == Result.SUCCEEDED
    endings.end_run(tx.decision, call, ending, spec)
    registry.note_run(tx.session, spec, tx.decision.now, succeeded=succeeded)


def _extend(session: Session, call: Call, also: str = "") -> bool:
    until = f"{session.dialect.clock} + lease_ttl"
    sql = f"UPDATE maintenance_call SET held_until = {until}, due_at = {until}{also}"
    return session.changed(f"{sql} WHERE {_OWN_HOLD}", call.id, call.token) > 0


def _write_cursor(session: Session, call: Call, value: str, now: float) -> None:
    row = {"job": call.job, "value": value, "stored_at": now}
    session.upsert("maintenance_cursor", "job", [row], ["value", "stored_at"])
