"""Keeps a decision's cost independent of how many calls wait.

Of one task's calls that need one lease and go to one broker queue, only as many as the lease has
slots can reserve it. So that many and one more compete for the lease: the head. The rest wait in a
first-in, first-out backlog that decisions do not read.
"""

from .calls import Call, Kind
from .decision import Decision
from .digests import digest
from .records import Scope
from .stages import Backlogged, Queued, Ready, Stage


def same_route(one: Call, other: Call) -> bool:
    return (
        one.task == other.task
        and (one.origin.app, one.origin.queue) == (other.origin.app, other.origin.queue)
        and Kind.INLINE not in (one.kind, other.kind)
    )


def key_of(call: Call, lease: str) -> str:
    return digest(call.task, call.origin.app, call.origin.queue, lease)


def file(decision: Decision, call: Call) -> None:
    """Move a ready call to a backlog if the head is full for one of its leases."""
    decision.calls.load(call.leases)
    for lease in call.leases:
        if len(_ahead_of(decision, call, lease)) > decision.slots(lease):
            decision.calls.move(call, Backlogged(*call.place, key_of(call, lease)))
            return


def next_up(decision: Decision, member: Call, lease: str) -> list[Call]:
    """The calls from `member`'s backlog for which the head now has room."""
    room = decision.slots(lease) + 1 - len(_head(decision, member, lease))
    if room <= 0:
        return []
    key = key_of(member, lease)

    def in_backlog(call: Call | None) -> bool:
        return call is not None and isinstance(call.state, Backlogged) and call.state.backlog == key

    if decision.streaks.unread_count(member.task):
        # The source still lists the calls that this decision has taken out.
        gone = sum(
            in_backlog(old) and not in_backlog(new) for old, new in decision.calls.versions()
        )
        decision.calls.adopt(decision.source.backlog(key, room + gone))
    waiting = filter(in_backlog, decision.calls.all())
    return sorted(waiting, key=lambda call: call.place.sequence)[:room]


def promote(decision: Decision, call: Call, departed: Call) -> None:
    """The call takes the latest joining time ahead of it, as if it had been sent back too."""
    ahead = [other for lease in call.leases for other in _ahead_of(decision, call, lease)]
    stored, sequence = decision.calls.as_stored(departed.id), call.place.sequence
    if stored and isinstance(stored.state, Queued) and stored.state.sequence < sequence:
        ahead.append(stored)
    decision.calls.move(call, Ready(max(c.place.joined_at for c in (call, *ahead)), sequence))
    file(decision, call)


def _ahead_of(decision: Decision, call: Call, lease: str) -> list[Call]:
    sequence = call.place.sequence
    return [other for other in _head(decision, call, lease) if other.place.sequence < sequence]


def _head(decision: Decision, member: Call, lease: str) -> list[Call]:
    # Calls held back by the pause of another lease must not fill this one's head.
    paused = {pause.name for pause in decision.pauses if pause.scope == Scope.LEASE}
    return [
        call
        for call in decision.calls.claiming(lease)
        if call.stage in (Stage.READY, Stage.LAPSED)
        and same_route(call, member)
        and (lease in paused or paused.isdisjoint(call.leases))
    ]
