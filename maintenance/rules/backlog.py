"""Keeps a decision's cost independent of how many calls wait.

A lane is the calls of one task that need one lease and go to one broker queue. Only as many of
them as the lease has slots can reserve it, so a lane keeps that many and one more in the lease's
queue, its front. The rest are a first-in, first-out backlog that decisions do not read, and that
takes the front's latest restamp on moving up.
"""

from .decision import Decision
from .records import Call, Kind, Scope, Stage, digest


def same_route(one: Call, other: Call) -> bool:
    return (
        (one.task, one.app, one.queue) == (other.task, other.app, other.queue)
        and Kind.INLINE not in (one.kind, other.kind)
    )  # fmt: skip


def lane_of(call: Call, lease: str) -> str:
    return digest(call.task, call.app, call.queue, lease)


def file(decision: Decision, call: Call) -> None:
    """Send a ready call to the backlog if the front of one of its lanes is full."""
    decision.load(call.leases)
    for lease in call.leases:
        if sum(c.turn < call.turn for c in _front(decision, call, lease)) > decision.slots(lease):
            decision.move(call, Stage.BACKLOG)
            call.lane = lane_of(call, lease)
            return


def next_up(decision: Decision, member: Call, lease: str) -> list[Call]:
    """The backlog calls for which the front of `member`'s lane now has room."""
    front = _front(decision, member, lease)
    room = decision.slots(lease) + 1 - len(front)
    if room <= 0:
        return []
    lane = lane_of(member, lease)
    if decision.unread_count(member.task):
        gone = sum(
            stored.lane == lane and getattr(decision.calls.get(call_id), "lane", None) != lane
            for call_id, stored in decision.stored_calls.items()
        )
        decision.adopt(decision.source.backlog(lane, room + gone))
    return sorted((c for c in decision.calls.values() if c.lane == lane), key=lambda c: c.turn)[
        :room
    ]


def promote(decision: Decision, call: Call, departed: Call) -> None:
    ahead = [
        c for lease in call.leases for c in _front(decision, call, lease) if c.turn < call.turn
    ]
    stored = decision.stored_calls.get(departed.id)
    if stored and stored.turn < call.turn:
        ahead.append(stored)
    call.joined_at = max(c.joined_at for c in (call, *ahead))
    decision.move(call, Stage.READY)
    file(decision, call)


def _front(decision: Decision, member: Call, lease: str) -> list[Call]:
    # Calls held back by the pause of another lease must not fill this one's front.
    paused = {pause.name for pause in decision.pauses if pause.scope == Scope.LEASE}
    return [
        call
        for call in decision.claims(lease)
        if call.stage in (Stage.READY, Stage.LAPSED)
        and same_route(call, member)
        and (lease in paused or paused.isdisjoint(call.leases))
    ]
