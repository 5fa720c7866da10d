"""Keeps a decision's cost independent of how many calls wait.

A lane is the calls of one task that need one lease and go to one broker queue. Only as many of
them as the lease has slots can reserve it, so a lane keeps that many and one more in the lease's
queue, its front. The rest are a first-in, first-out backlog that decisions do not read, and that
takes the front's latest restamp on moving up.
"""

from .board import Board
from .records import Call, Kind, Scope, Stage, digest


def same_route(one: Call, other: Call) -> bool:
    return (
        (one.task, one.app, one.queue) == (other.task, other.app, other.queue)
        and Kind.INLINE not in (one.kind, other.kind)
    )  # fmt: skip


def lane_of(call: Call, lease: str) -> str:
    return digest(call.task, call.app, call.queue, lease)


def file(board: Board, call: Call) -> None:
    """Send a ready call to the backlog if the front of one of its lanes is full."""
    board.load(call.leases)
    for lease in call.leases:
        if sum(c.turn < call.turn for c in _front(board, call, lease)) > board.slots(lease):
            board.move(call, Stage.BACKLOG)
            call.lane = lane_of(call, lease)
            return


def next_up(board: Board, member: Call, lease: str) -> list[Call]:
    """The backlog calls for which the front of `member`'s lane now has room."""
    front = _front(board, member, lease)
    room = board.slots(lease) + 1 - len(front)
    if room <= 0:
        return []
    lane = lane_of(member, lease)
    if board.unread_count(member.task):
        gone = sum(
            stored.lane == lane and getattr(board.calls.get(call_id), "lane", None) != lane
            for call_id, stored in board.stored_calls.items()
        )
        board.adopt(board.source.backlog(lane, room + gone))
    return sorted((c for c in board.calls.values() if c.lane == lane), key=lambda c: c.turn)[:room]


def promote(board: Board, call: Call, departed: Call) -> None:
    ahead = [c for lease in call.leases for c in _front(board, call, lease) if c.turn < call.turn]
    stored = board.stored_calls.get(departed.id)
    if stored and stored.turn < call.turn:
        ahead.append(stored)
    call.joined_at = max(c.joined_at for c in (call, *ahead))
    board.move(call, Stage.READY)
    file(board, call)


def _front(board: Board, member: Call, lease: str) -> list[Call]:
    # Calls held back by the pause of another lease must not fill this one's front.
    paused = {pause.name for pause in board.pauses if pause.scope == Scope.LEASE}
    return [
        call
        for call in board.claims(lease)
        if call.stage in (Stage.READY, Stage.LAPSED)
        and same_route(call, member)
        and (lease in paused or paused.isdisjoint(call.leases))
    ]
