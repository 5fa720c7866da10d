"""Sends a release's wakes while the release is still on its way to PostgreSQL's disk.

The release commits without waiting for the disk, the wakes go out, and only then do we wait. If the
server crashes in between, the release is made again, and a wake that came too early finds its call
still waiting. No body starts too early: its own commit is durable, and so then is all before it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from maintenance.rules.decision import Changes, Effects
from maintenance.rules.stages import Stage

from .session import Row, Session, Statement, marks

#: So much fits in a socket's buffer. A frozen process that was sent more would keep its locks.
_MOST_WAKES, _MOST_BYTES = 4, 4000


@dataclass(slots=True)
class HandOver(Effects):
    """The effects of a release that may not be on disk yet."""

    messages: list[Row] = field(default_factory=list)  # of its wakes, unless they are large


def messages_query(call_ids: Collection[str], only: str = "") -> Statement:
    return Statement(
        "SELECT call_id, content_type, content_encoding, body, metadata "
        f"FROM maintenance_message WHERE call_id IN ({marks(call_ids)}){only}",
        tuple(call_ids),
    )


def hasten(session: Session, changes: Changes, effects: Effects) -> Effects:
    """Call it last in a release's transaction. If it returns a `HandOver`, `is_on_disk` is due."""
    wakes = [call.id for call in effects.outbox if call.stage == Stage.GRANTED]
    # A wake can be taken back, by doing nothing when it arrives. The other effects cannot.
    only_wakes = len(wakes) == len(effects.outbox) and not effects.deferrals
    possible = session.batches and not session.connection.in_atomic_block
    if not (possible and changes.runs and only_wakes and 0 < len(wakes) <= _MOST_WAKES):
        return effects
    hand_over = HandOver(effects.now, outbox=effects.outbox)
    small = f" AND octet_length(body) + octet_length(metadata) < {_MOST_BYTES}"
    session.write("SET LOCAL synchronous_commit = off")
    session.expect(query := messages_query(wakes, small))
    session.on_commit(lambda: hand_over.messages.extend(session.rows(query)))
    return hand_over


def is_on_disk(session: Session, changes: Changes) -> bool:
    """False if a crash has undone the release. Locking a row is a write, so this waits for disk."""
    run = changes.runs[0]
    sql = "SELECT 1 FROM maintenance_run WHERE call_id = %s AND ended_at = %s FOR UPDATE"
    return bool(session.select(sql, run.call.id, run.ended_at))
