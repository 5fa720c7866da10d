"""Notices that the tables were restored from a backup, whose calls may have run since.

One row records which physical table it was written to. A backup carries the row into another.
"""

import time
from weakref import WeakKeyDictionary

from maintenance.rules import streaks
from maintenance.rules.calls import Kind
from maintenance.rules.decision import Decision
from maintenance.rules.records import Block, Reason
from maintenance.rules.stages import Restored, Stage

from .reading import Reader
from .rows import WAITING_STAGES
from .session import Session

_LOOK_EVERY_SECONDS = 1.0
_NOTE_EVERY_SECONDS = 60
_looked_at: WeakKeyDictionary[Session, float] = WeakKeyDictionary()
#: A tick is harmless to repeat, since its schedule would soon send another.
AT_RISK = f"kind = '{Kind.CALL}' AND stage IN ({WAITING_STAGES})"


def is_pending(session: Session) -> bool:
    """Whether there has been a restore that no decision has dealt with. It only reads."""
    return _look(session)[0]


def check_periodically(session: Session) -> bool:
    """As `is_pending`, at most once a second for a connection, and keeping the record current."""
    if time.monotonic() < _looked_at.get(session, 0):
        return False
    restored, outdated = _look(session)
    if not restored:
        if outdated:
            _note(session)
            session.flush()  # now, as it must not join the transaction that follows
        _looked_at[session] = time.monotonic() + _LOOK_EVERY_SECONDS
    return restored


def quarantine(decision: Decision, reader: Reader, session: Session, *, sure: bool = False) -> None:
    """Hold back what may have run already. It is plain SQL because all has to commit at once."""
    if not (sure or is_pending(session)):  # another process has just done it
        return
    now = decision.now
    deferred = f"{AT_RISK} AND deferred_since IS NOT NULL"
    session.write(
        "DELETE FROM maintenance_claim "
        f"WHERE call_id IN (SELECT id FROM maintenance_call WHERE {deferred})"
    )
    session.write(
        f"UPDATE maintenance_deferral SET reason = '{Reason.RESTORED}', blocked_by = '', "
        "waiting = waiting + (SELECT COUNT(started_at) FROM maintenance_call "
        f"WHERE task = task_name AND {deferred}) "
        f"WHERE task_name IN (SELECT task FROM maintenance_call WHERE {deferred})"
    )
    session.write(
        f"UPDATE maintenance_call SET stage = '{Stage.RESTORED}', backlog = NULL, "
        "position = NULL, job_backlog = NULL, share = NULL, "
        "rated_leases = NULL, throttled_until = NULL, started_at = NULL, "
        "granted_until = NULL, asleep_until = NULL, reason = NULL, wake_at = NULL, wakes = 0, "
        f"due_at = expires_at WHERE {deferred}"
    )
    session.write(
        "UPDATE maintenance_call SET from_backup = %s, rerun = %s, due_at = held_until "
        f"WHERE stage = '{Stage.RUNNING}'",
        *(True, False),
    )
    # Ticks may have been behind the calls that have just left the queue.
    ticks = f"kind = '{Kind.TICK}' AND stage IN ({WAITING_STAGES})"
    session.write(f"UPDATE maintenance_call SET due_at = %s WHERE {ticks}", now)
    # Fences given since the backup are lost. The time in microseconds is above them all.
    decision.changes.counter = max(decision.changes.counter, int(now * 1e6))
    session.write("UPDATE maintenance_lock SET counter = %s", decision.changes.counter)
    _note(session)
    for call in decision.calls.adopt(reader.where(f"{AT_RISK} AND deferred_since IS NULL")):
        decision.calls.move(call, Restored(*call.place))
        streaks.defer(decision, call, Block(Reason.RESTORED))


def _look(session: Session) -> tuple[bool, bool]:
    """Whether the tables were restored, and whether the record needs writing."""
    if not session.dialect.table_identity:
        return False, False
    ((identity, created_at, recorded, seen_at, now),) = session.select(
        f"SELECT t.*, i.table_identity, i.seen_at, {session.dialect.clock} "
        f"FROM ({session.dialect.table_identity}) t LEFT JOIN maintenance_installation i ON 1 = 1"
    )
    if recorded is None or recorded == identity:
        return False, recorded is None or now - seen_at > _NOTE_EVERY_SECONDS
    # A replica's table is another too, but the row has been written since that one was made.
    return created_at is None or created_at >= int(seen_at), True


def _note(session: Session) -> None:
    if session.dialect.table_identity:
        ((identity, _),) = session.select(session.dialect.table_identity)
        row = {"id": 1, "table_identity": identity, "seen_at": session.now()}
        session.upsert("maintenance_installation", "id", [row], ["table_identity", "seen_at"])
