"""What a call reads and writes for itself, from its arrival to its end."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from maintenance.conf import config
from maintenance.rules import arrivals, endings, streaks
from maintenance.rules.arrivals import Arrival, Delivery, Skipped, Verdict, Waiting
from maintenance.rules.calls import Call, Kind
from maintenance.rules.decision import Decision
from maintenance.rules.endings import Ending
from maintenance.rules.jobs import JobKind
from maintenance.rules.progress import Report
from maintenance.rules.queue import successor
from maintenance.rules.records import Result, StreakEnd
from maintenance.rules.spec import Spec
from maintenance.rules.stages import Running, Stage
from maintenance.rules.window import window_from

from . import database, registry, schedule_rows
from .reading import (
    calls_query,
    claims_query,
    extend_by_heartbeat,
    job_state_query,
    pauses_query,
    results_query,
    twins_query,
    unlocked_reader,
)
from .rows import CALL_COLUMNS, call_from
from .session import Session, Statement
from .transactions import Hint, StoredMessage, Transaction, decide


class CursorChange(NamedTuple):
    """What a run's end does to its cursor."""

    unsaved: str | None = None
    exists: bool = False


class Finished(NamedTuple):
    result: str  # as it is on record: `lost` if the hold was no longer ours
    lives_on: bool  # the call or its retry is parked, or it has been run again
    deferred: Waiting | None = None  # if it stepped aside or deferred itself


class HoldStatus(Enum):
    """What a checkpoint learns about its hold."""

    HELD = auto()
    CANCELLED = auto()  # and still held
    LOST = auto()


class YieldCauses(NamedTuple):
    paused: bool
    window_opens_in: float | None  # if it has closed on a call that has to stay in it
    successor: str | None


def arrive(
    arrival: Arrival,
    spec: Spec | None,
    message: Callable[[], StoredMessage] | None = None,
    committed: Callable[[Verdict], object] | None = None,
) -> Verdict:
    call, woken = arrival.call, arrival.delivery.woken_at is not None
    is_retry = call.kind != Kind.INLINE and call.is_retry

    def event(tx: Transaction) -> Verdict:
        if is_retry and _was_cancelled(tx, call):
            if parked := tx.decision.calls.get(call.id):
                endings.cancel(tx.decision, [parked], StreakEnd.REVOKED)
            return Skipped(None)
        if call.origin.schedule and not woken:
            schedule_rows.note_tick(tx.session, call, tx.decision.now)
        verdict = arrivals.arrive(tx.decision, arrival)
        if arrival.delivery.distinct and _is_fresh(tx, call, verdict):
            # Its id may have been an earlier call's, whose retry has yet to finish with the cursor.
            tx.session.delete("maintenance_cursor", "cursor_key", [call.cursor_key])
        # No worker registers the name of a hold() block.
        if spec and call.kind == Kind.INLINE and not tx.decision.calls.as_stored(call.id):
            registry.write(tx.session, spec, tx.decision.now)
        return verdict

    expected = [] if woken or call.kind == Kind.INLINE else [results_query(call.id)]
    if is_retry:
        expected += [_attempts_query(call), _last_attempt_query(call)]
    if job_id := arrival.possible_job or (call.kind == Kind.TICK and call.job.id):
        expected.append(job_state_query(job_id))
    if call.origin.twin and not woken:
        expected.append(twins_query(call.twin_keys))
    hint = Hint(call, arrival.delivery.presumed or not woken, expected, woken)
    return decide(event, hint, message=message, committed=committed)


def _was_cancelled(tx: Transaction, retry: Call) -> bool:
    """Celery sends a retry before its run ends, so it can only be stopped when it arrives."""
    for call in tx.reader.matching(_attempts_query(retry)):
        if call.stage == Stage.RUNNING:
            return call.id != retry.id and bool(call.hold.cancelled)
    return any(
        result == Result.REVOKED for (result,) in tx.session.rows(_last_attempt_query(retry))
    )


def _attempt_range(call: Call) -> tuple[str, str]:
    # An attempt is hexadecimal. Unlike LIKE, a range uses the index on every database.
    return f"{call.cursor_key}:0", f"{call.cursor_key}:g"


def _attempts_query(call: Call) -> Statement:
    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE c.id BETWEEN %s AND %s"
    return Statement(sql, _attempt_range(call))


def _last_attempt_query(call: Call) -> Statement:
    return Statement(
        "SELECT result FROM maintenance_run WHERE call_id BETWEEN %s AND %s "
        "ORDER BY ended_at DESC LIMIT 1",
        _attempt_range(call),
    )


def _is_fresh(tx: Transaction, call: Call, verdict: Verdict) -> bool:
    """Whether the call is neither a retry, nor known already, nor a copy."""
    taken = isinstance(verdict, arrivals.Started | Waiting)
    return taken and not call.is_retry and not tx.decision.calls.as_stored(call.id)


def preview(call_id: str, delivery: Delivery) -> Delivery | None:
    """None if a message has nothing to do. It takes no lock: `arrive` has the last word."""

    def read(session: Session) -> Delivery | None:
        known = next(map(call_from, session.rows(calls_query([call_id]))), None)
        if known and known.presumed and delivery.woken_at is not None:
            return delivery._replace(presumed=True)
        copy = arrivals.is_copy(unlocked_reader(session), known, call_id, delivery)
        return None if copy else delivery

    return database.main.run(read)


def finish(
    call: Call,
    ending: Ending,
    spec: Spec,
    cursor: CursorChange,
    message: Callable[[], StoredMessage] | None = None,
) -> Finished:
    deferred = ending.result in (Result.YIELDED, Result.DEFERRED)

    def event(tx: Transaction) -> Finished:
        decision = tx.decision
        decision.calls.load(call.leases)
        held = decision.calls.get(call.id)
        if held is None or held.stage != Stage.RUNNING or held.token != call.token:
            results = {run.fence: run.result for run in tx.reader.results(call.id)}
            result = results.get(call.hold.fence, Result.LOST)
            lives_on = held is not None or max(results, default=0) > call.hold.fence
            if held and held.in_streak and deferred:
                streaks.repeat_announcement(decision, held, call.token)
        else:
            result = end_run(tx, held, ending, spec)
            lives_on = held in decision.calls
            if result in (Result.SUCCEEDED, Result.FAILED, Result.IGNORED, Result.REVOKED):
                keys = [call.cursor_key] if cursor.exists else []
                tx.session.delete("maintenance_cursor", "cursor_key", keys)
            elif cursor.unsaved is not None:
                _write_cursor(tx.session, call, cursor.unsaved, decision.now)
        if result == Result.REVOKED:
            lives_on = _drop_parked_retry(tx, call) or lives_on
        if deferred and result == ending.result:
            return Finished(
                result, lives_on, Waiting(held or call, decision.streaks.get(call.task))
            )
        return Finished(result, lives_on)

    return decide(event, Hint(call, call.wait is None), message=message)


def _drop_parked_retry(tx: Transaction, cancelled: Call) -> bool:
    """True if the run's retry had been parked. Celery is then told of that one's end alone."""
    attempts = tx.decision.calls.adopt(tx.reader.matching(_attempts_query(cancelled)))
    retries = [call for call in attempts if call.id != cancelled.id]
    endings.cancel(tx.decision, retries, StreakEnd.REVOKED)
    return any(call.stage == Stage.DROPPED for call in retries)


def record(arrival: Arrival, ending: Ending, spec: Spec, seconds: float) -> Finished:
    """Put on record a run that took no lease of its own."""

    def event(tx: Transaction) -> Finished:
        call = _as_run(tx.decision, arrival, seconds)
        end_run(tx, call, ending, spec)
        streak = tx.decision.streaks.get(call.task) if ending.result == Result.DEFERRED else None
        return Finished(ending.result, False, Waiting(call, streak) if streak else None)

    return decide(event, Hint(arrival.call, alone=True))


def fail(arrival: Arrival, ending: Ending, spec: Spec) -> bool:
    """Put on record a call that failed before it could start. False if its message is a copy."""
    call = arrival.call

    def event(tx: Transaction) -> bool:
        decision = tx.decision
        known = decision.calls.get(call.id)
        if arrivals.is_copy(tx.reader, known, call.id, arrival.delivery):
            return False
        if known and not arrival.delivery.distinct:
            if not (known.in_streak and arrival.delivery.woken_at):
                return False
            # Celery is about to store the failure, so the call must not be woken again.
            decision.calls.remove(known)
        run = _as_run(decision, arrival, 0)
        if known and known in decision.calls:  # another call with the same message
            run.id = f"{call.token}:0"
        end_run(tx, run, ending, spec)
        return True

    return decide(event)


def give_up(call: Call) -> None:
    def event(tx: Transaction) -> None:
        if waiting := tx.decision.calls.get(call.id):
            endings.give_up(tx.decision, waiting)

    decide(event)


def allow_wake(call: Call) -> None:
    """The call's DEFERRED state is stored, so a wake can no longer overtake it."""

    def event(tx: Transaction) -> None:
        if parked := tx.decision.calls.get(call.id):
            parked.wake = parked.wake._replace(quiet_until=None)
            if parked.wake.wake_at is not None and not parked.wake.wakes:
                endings.send_soon(tx.decision, parked)

    decide(event, Hint(expected=[calls_query([call.id])]))


def is_granted(call: Call) -> bool:
    sql = f"SELECT 1 FROM maintenance_call WHERE id = %s AND stage = '{Stage.GRANTED}'"
    return bool(database.main.select(sql, call.id))


def live_hold(call_id: str, token: str) -> Call | None:
    def read(session: Session) -> Call | None:
        for call in map(call_from, session.rows(calls_query([call_id]))):
            if call.stage == Stage.RUNNING and call.token == token:
                extend_by_heartbeat(session, call)
                return None if call.hold_expired(session.now()) else call
        return None

    return database.main.run(read)


def renew(call: Call) -> bool:
    """Extend the hold if it is still ours. One statement and no lock row, so no decision waits."""
    return database.heartbeat.run(lambda session: _extend(session, call))


def renew_at_checkpoint(call: Call, report: Report | None) -> bool:
    """For a watched run, whose own thread never waits for the database."""
    return database.heartbeat.run(
        lambda session: _extend(session, call, *_checkpoint_columns(session.dialect.clock, report))
    )


def checkpoint(call: Call, cursor: str | None, report: Report | None = None) -> HoldStatus:
    """Store the cursor and the progress, and renew, if the hold is still ours."""

    def write(session: Session) -> HoldStatus:
        columns, values = _checkpoint_columns(session.dialect.clock, report)
        with session.transaction():
            # Only a hold that is cancelled or lost pays for a second statement, to learn which.
            if not _extend(session, call, columns, values, " AND cancelled IS NOT TRUE"):
                return HoldStatus.CANCELLED if _extend(session, call) else HoldStatus.LOST
            if cursor is not None:
                _write_cursor(session, call, cursor, session.now())
        return HoldStatus.HELD

    # On SQLite a second connection could not commit while the body iterates over a query.
    return database.main.run(write, borrow=database.django_connection().vendor == "sqlite")


def read_cursor(call: Call) -> str | None:
    sql = "SELECT value FROM maintenance_cursor WHERE cursor_key = %s"
    borrow = database.django_connection().vendor == "sqlite"
    rows = database.main.run(lambda session: session.select(sql, call.cursor_key), borrow=borrow)
    return str(rows[0][0]) if rows else None


def yield_causes(call: Call, *, slice_used: bool) -> YieldCauses:
    """Whether a running call has cause to step aside. It takes no lock."""

    def read(session: Session) -> YieldCauses:
        session.expect(session.clock_query, pauses_query(session))
        reader = unlocked_reader(session)
        now, pauses = reader.now(), reader.pauses()
        paused = any(pause.covers(call.task, call.leases) for pause in pauses)
        window = window_from(call.options.window) if call.options.stay_in_window else None
        opens_in = window.next_change(now) - now if window and not window.is_open(now) else None
        if not slice_used:
            return YieldCauses(paused, opens_in, None)
        claims = {c.id: c for c in map(call_from, session.rows(claims_query(call.leases)))}
        ahead = successor(call, claims.values(), config().slots_of, pauses, now)
        return YieldCauses(paused, opens_in, ahead)

    return database.main.run(read)


def _as_run(decision: Decision, arrival: Arrival, seconds: float) -> Call:
    """The call as it would be after running this long within the hold of another."""
    run = arrivals.identified(decision, arrival)
    run.nesting = run.nesting._replace(outer_leases=run.lease_set)
    run.state = Running(0, *arrival.process, decision.now - seconds, held_until=float("inf"))
    return run


def end_run(tx: Transaction, call: Call, ending: Ending, spec: Spec) -> Result:
    result = endings.end_run(tx.decision, call, ending, spec)
    succeeded = result == Result.SUCCEEDED
    if succeeded and call.job.kind != JobKind.LEASES:
        schedule_rows.settle(tx.session, tx.decision.now, "job_id", [call.job.id])
    registry.note_run(tx.session, spec, tx.decision.now, succeeded=succeeded)
    return result


def _checkpoint_columns(clock: str, report: Report | None) -> tuple[str, tuple[object, ...]]:
    if report is None:
        return f", checkpoint_at = {clock}", ()
    # A count that goes back has started again, and so does the rate. MySQL assigns from left to
    # right, so `done` is set after it has been read.
    goes_on = "CASE WHEN done <= %s THEN"
    columns = (
        f", first_reported_at = {goes_on} first_reported_at ELSE {clock} END"
        f", first_done = {goes_on} first_done ELSE %s END"
        f", checkpoint_at = {clock}, reported_at = {clock}, done = %s, total = %s"
    )
    return columns, (*[report.done] * 4, report.total)


def _extend(
    session: Session, call: Call, also: str = "", values: tuple[object, ...] = (), only: str = ""
) -> bool:
    """A hold that renews itself is alive, whatever a restore has suggested."""
    until = f"{session.dialect.clock} + {float(call.options.lease_ttl)}"
    return (
        session.changed(
            f"UPDATE maintenance_call SET held_until = {until}, due_at = {until}, from_backup = %s"
            f"{also} WHERE id = %s AND token = %s AND stage = '{Stage.RUNNING}'{only}",
            *(False, *values, call.id, call.token),
        )
        > 0
    )


def _write_cursor(session: Session, call: Call, value: str, now: float) -> None:
    row = {"cursor_key": call.cursor_key, "value": value, "stored_at": now}
    session.upsert("maintenance_cursor", "cursor_key", [row], ["value", "stored_at"])
