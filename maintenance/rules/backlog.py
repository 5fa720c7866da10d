"""Which of a task's waiting calls compete for leases. It keeps a decision's cost constant.

Of one job, only as many calls as could run at once go forward, by priority and then arrival. The
rest are `Behind`. Of those that go forward for one task, lease and broker queue, one more than the
lease has slots compete, lowest share first: the head. The rest are `Backlogged`. Plain and shared
calls have a head each.

A call is also backlogged while too many of its task's wakes are still on their way.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations

from . import crowds, shares
from .calls import Call, Kind
from .decision import Decision
from .digests import digest
from .queue import hindrance, width
from .records import Scope
from .stages import (
    COMPETING,
    QUEUEING,
    WAKING,
    Backlogged,
    Behind,
    InBacklog,
    Queued,
    Ready,
    Stage,
)

#: Wakes of one task that may be on their way to one broker queue.
WAKES_AT_ONCE = 16
_SECONDS_PER_PRIORITY = 1e10
_key = lru_cache(maxsize=1024)(digest)
_PLACED = (Stage.GRANTED, Stage.RUNNING)
#: The moves of a call that only comes for its grant, which leave no room in any queue.
_CLAIMS = tuple((Stage.GRANTED, stage) for stage in _PLACED)
#: The moves of a job's next call towards its start, which leave no room in that job.
_ADVANCES = tuple(combinations((Stage.BACKLOG, Stage.READY, Stage.GRANTED), 2))


def same_route(one: Call, other: Call) -> bool:
    return (
        one.task == other.task
        and (one.origin.app, one.origin.queue) == (other.origin.app, other.origin.queue)
        and Kind.INLINE not in (one.kind, other.kind)
    )


def job_key(call: Call) -> str:
    return _key(call.job.id, call.origin.app, call.origin.queue, call.lease_set, *call.shared)


def task_key(call: Call, lease: str = "") -> str:
    """Names the task's backlog for a lease, or with none, its calls that `WAKES_AT_ONCE` delays."""
    kind = ["shared"] if lease in call.shared else []
    return _key(call.task, call.origin.app, call.origin.queue, lease, *kind)


def file(decision: Decision, call: Call) -> None:
    """Put a call that has just become ready where it belongs among its task's others."""
    if call.kind == Kind.INLINE:
        return
    crowds.read_own(decision, call)
    forward = _forward(decision, call)
    waiting = sorted((c for c in forward if c.stage not in _PLACED), key=_job_order)
    room = max(0, width(call, decision.slots) - (len(forward) - len(waiting)))
    staying = call in waiting[:room]
    for other in waiting[room:]:
        if staying:  # a more urgent call takes over the other's turn
            if call.share is None:
                call.share, call.newcomer = other.share, other.newcomer
            call.amend(**min(call.place, other.place)._asdict())
        other.share = None
        decision.calls.move(other, Behind(*other.place, job_key(call), _job_order(other)[0]))
    if staying:
        _take_place_in_task(decision, call)


def rising(decision: Decision, member: Call, seen: set[str]) -> Iterator[Call]:
    """The calls in backlogs that there is room for, now that `member` may have left its place."""
    if not decision.streaks.get(member.task):
        return
    if not (member.id == decision.arriving and _move_of(decision, member) in _CLAIMS):
        yield from _rising_on_leases(decision, member, seen)
    if (key := task_key(member)) not in seen:
        seen.add(key)
        if _first(decision, member, key, 1):
            yield from _first(decision, member, key, _room_for_wakes(decision, member))


def _move_of(decision: Decision, call: Call) -> tuple[Stage, Stage] | None:
    """Its stages before this decision and now, if it is plain and has stayed in its job."""
    before, after = decision.calls.as_stored(call.id), decision.calls.get(call.id)
    # Shared calls are let in a few at a time, and each start lets in more.
    if call.shared or not (before and after and job_key(before) == job_key(after)):
        return None
    return before.stage, after.stage


def _rising_on_leases(decision: Decision, member: Call, seen: set[str]) -> Iterator[Call]:
    if (key := job_key(member)) not in seen and _move_of(decision, member) not in _ADVANCES:
        seen.add(key)
        if decision.streaks.unread_count(member.task):
            decision.source.expect_backlogs(member)
        if first := _first(decision, member, key, room := width(member, decision.slots)):
            yield from first[: max(0, room - len(_forward(decision, member)))]
    for lease in member.leases:
        if (key := task_key(member, lease)) not in seen:
            seen.add(key)
            room = decision.slots(lease) + 1 - len(_head(decision, member, lease))
            yield from _first(decision, member, key, room)


def promote(decision: Decision, call: Call, departed: Call) -> None:
    """The call joins as of its task's latest turn, as if it had been sent to the back each time."""
    crowds.read_own(decision, call)
    stored = decision.calls.as_stored(departed.id)
    others = (c for lease in call.leases for c in decision.calls.claiming(lease))
    moments = [call.place.joined_at]
    for other in (*others, *([stored] if stored else [])):
        if other.task == call.task and not set(other.leases).isdisjoint(call.leases):
            # A presumed start counts only while it stands, and then it is among the claims.
            if other.turn_at and not (other is stored and other.presumed):
                moments.append(other.turn_at)
            elif isinstance(other.state, Queued) and (
                call.stage == Stage.BACKLOG or other.state.sequence < call.place.sequence
            ):
                moments.append(other.state.joined_at)
    decision.calls.move(call, Ready(max(moments), call.place.sequence))
    file(decision, call)


def hold_back_wake(decision: Decision, call: Call) -> bool:
    """Backlog a call that could be granted, if enough wakes are on the way to its queue."""
    # A run's end frees a worker, so handing over its slots cannot flood a queue.
    hand_over = decision.changes.runs and not call.shared
    if hand_over or not call.has_message or call.id == decision.arriving:
        return False
    streak = decision.streaks.get(call.task)
    if not streak or streak.waiting <= WAKES_AT_ONCE or _room_for_wakes(decision, call) > 0:
        return False
    _backlog(decision, call, task_key(call))
    return True


def _backlog(decision: Decision, call: Call, key: str) -> None:
    decision.calls.move(call, Backlogged(*call.place, key, call.share or 0, job_key(call)))


def _take_place_in_task(decision: Decision, call: Call) -> None:
    """A task keeps its places in a queue, and its jobs take them in the order of their shares."""
    if call.share is None:
        shares.enter(decision, call)
    siblings = {
        other.id: other
        for lease in call.leases
        for other in decision.calls.claiming(lease)
        if other.task == call.task and other.stage in COMPETING and other.kind != Kind.INLINE
    }
    places = sorted(other.place.joined_at for other in siblings.values())
    for other, joined_at in zip(sorted(siblings.values(), key=_share_order), places, strict=True):
        decision.calls.reorder(other, joined_at)
    for lease in call.leases:
        head = sorted(_head(decision, call, lease), key=_share_order)
        for other in head[decision.slots(lease) + 1 :]:
            if other.stage in QUEUEING:
                _backlog(decision, other, task_key(other, lease))


def _forward(decision: Decision, member: Call) -> list[Call]:
    """The calls of `member`'s job that hold, compete, or are next in their job."""
    key = job_key(member)
    stages = (*(_PLACED if member.plain_leases else ()), *COMPETING, Stage.BACKLOG)
    if decision.streaks.unread_count(member.task):
        decision.source.expect_backlogs(member)
        decision.calls.adopt(decision.source.backlogged_heads(key))
    return [
        call
        for call in decision.calls.all()
        if (call.job.id, call.lease_set) == (member.job.id, member.lease_set)
        and call.shared == member.shared
        and call.stage in stages
        and same_route(call, member)
        and not call.hold_expired(decision.now)
    ]


def _head(decision: Decision, member: Call, lease: str) -> list[Call]:
    # Calls held back by the pause of another lease must not fill this one's head.
    paused = {pause.name for pause in decision.pauses if pause.scope == Scope.LEASE}
    claims = decision.calls.claiming(lease)
    head = [
        call
        for call in claims
        if call.stage in COMPETING
        and same_route(call, member)
        and (lease in call.shared) == (lease in member.shared)
        and (lease in paused or paused.isdisjoint(call.leases))
    ]
    # Nor must calls that wait for another lease, while this one is open to all who share it.
    if lease in member.shared and all(
        lease in c.shared or not _active(decision, c) for c in claims
    ):
        return [call for call in head if not _active(decision, call)]
    return head


def _active(decision: Decision, call: Call) -> bool:
    """Whether it holds its leases, or reserves them."""
    if call.stage == Stage.READY:
        return not hindrance(call, decision.pauses, decision.now)
    return call.stage in _PLACED and not call.hold_expired(decision.now)


def _first(decision: Decision, member: Call, key: str, count: int) -> list[Call]:
    if count <= 0:
        return []
    if decision.streaks.unread_count(member.task):
        decision.calls.load_backlog(key, count)
    found = [
        (state.position, state.sequence, call.id, call)
        for call in decision.calls.all()
        if isinstance(state := call.state, InBacklog) and state.backlog == key
    ]
    return [call for *_, call in sorted(found)[:count]]


def _room_for_wakes(decision: Decision, member: Call) -> int:
    calls = decision.calls
    # A presumed start lets no other wake go, so it must hold none back.
    here = sum(c.stage in WAKING and not c.presumed and same_route(c, member) for c in calls.all())
    origin = member.origin
    stored = decision.source.waking(member.task, origin.app, origin.queue, 2 * WAKES_AT_ONCE)
    return WAKES_AT_ONCE - here - sum(not calls.as_stored(call_id) for call_id in stored)


def _job_order(call: Call) -> tuple[float, int]:
    # A tick that replaced its twin has the twin's wait.
    arrived_at = min(call.arrived_at, call.wait.deferred_since) if call.wait else call.arrived_at
    return call.origin.priority * _SECONDS_PER_PRIORITY + arrived_at, call.place.sequence


def _share_order(call: Call) -> tuple[float, int]:
    return call.share or 0, call.place.sequence
