"""Earliest deadline first: who may start, and what stops the others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from .calls import Call
from .records import Block, Pause, Reason
from .stages import COMPETING, Queued, Ready, Stage, Throttled
from .window import window_from

Slots = Callable[[str], int]


def rank(call: Call) -> tuple[bool, float, float, int, str]:
    """One order for all leases, so that reservations can never wait on each other in a ring."""
    # A nested call goes first: the reservations ahead of it may be waiting for its outer hold.
    nested = bool(call.nesting.outer_leases)
    return (not nested, call.deadline, call.share or 0, call.place.sequence, call.id)


def width(call: Call, slots: Slots) -> int:
    """How many calls like this one can run at once. Those that take no slot queue one by one."""
    return min(map(slots, call.plain_leases), default=1)


def hindrance(call: Call, pauses: Sequence[Pause], now: float) -> Block | None:
    """What keeps a call from starting even when its leases are free."""
    # A nested call is part of running work, which a pause lets finish.
    if pauses and not call.nesting.outer_leases:
        others = (pause for pause in pauses if pause.token not in call.nesting.own_pauses)
        if ends := [pause.ends_at for pause in others if pause.covers(call.task, call.leases)]:
            return Block(Reason.PAUSED, until=max(ends))
    window = window_from(call.options.window)
    if window and not window.is_open(now):
        return Block(Reason.OUTSIDE_WINDOW, until=window.next_change(now))
    return None


def blocks(
    calls: Iterable[Call], slots: Slots, pauses: Sequence[Pause], now: float
) -> dict[str, Block | None]:
    """For each ready or throttled call, what blocks it, or None if it has a slot of every lease.

    The answer for a call is right if `calls` has everything that claims one of its leases. Of a
    lease's shared holders, one that has not expired is enough.
    """
    present = [call for call in calls if not call.hold_expired(now)]
    if len(present) == 1 and present[0].stage == Stage.READY:  # the usual case
        return {present[0].id: hindrance(present[0], pauses, now)}
    running = [call for call in present if call.stage == Stage.RUNNING]
    running.sort(key=lambda call: call.hold.fence)
    queued = sorted((call for call in present if isinstance(call.state, Queued)), key=rank)
    verdicts = {c.id: hindrance(c, pauses, now) for c in queued if c.stage == Stage.READY}
    ready = [call for call in queued if call.stage == Stage.READY and not verdicts[call.id]]
    granted = [call for call in queued if call.stage == Stage.GRANTED]
    holders = _by_lease([*running, *(call for call in granted if call.presumed)])
    promised = _by_lease(call for call in granted if not call.presumed)
    following = _following([*running, *granted], ready, slots)

    for lease, queue in _by_lease(c for c in ready if c.id not in following).items():
        for call, block in _left_waiting(lease, holders[lease], promised[lease], queue, slots):
            earlier = verdicts[call.id]
            if earlier is None or earlier.reason != Reason.LEASE_HELD:
                verdicts[call.id] = block
    for call_id, leader in following.items():
        holds = leader.stage == Stage.RUNNING or leader.presumed
        reason = Reason.LEASE_HELD if holds else Reason.QUEUED_BEHIND
        verdicts[call_id] = verdicts.get(leader.id) or Block(reason, leader.task)
    for call in queued:
        if isinstance(call.state, Throttled):
            for_rate = Block(Reason.RATE_LIMITED, until=call.state.throttled_until)
            verdicts[call.id] = hindrance(call, pauses, now) or for_rate
    return verdicts


def _left_waiting(
    lease: str, holders: list[Call], promised: list[Call], queue: list[Call], slots: Slots
) -> Iterator[tuple[Call, Block]]:
    """A lease admits one kind at a time, in order: any number shared, or a plain one per slot."""
    shared = lease in (holders or promised or queue)[0].shared
    room = len(queue) if shared else max(0, slots(lease) - len(holders) - len(promised))
    other_kind = (n for n, call in enumerate(queue[:room]) if (lease in call.shared) != shared)
    waiting = queue[next(other_kind, room) :]
    full = not shared and len(holders) >= slots(lease)
    for call in waiting:
        alike = (lease in call.shared) == shared
        if full or (holders and not alike):
            yield call, Block(Reason.LEASE_HELD, holders[0].task)
        else:
            behind_other_kind = alike and (lease in waiting[0].shared) != shared
            ahead = waiting if behind_other_kind else promised or queue
            yield call, Block(Reason.QUEUED_BEHIND, ahead[0].task)


def _following(placed: list[Call], ready: list[Call], slots: Slots) -> dict[str, Call]:
    """By id, the ready calls that wait for their own job, with the call that each waits for."""
    ahead = defaultdict[object, list[Call]](list)
    following = {}
    for call in (c for c in (*placed, *ready) if c.plain_leases):
        own = ahead[call.job.id, call.leases]
        if call.stage == Stage.READY and own and len(own) >= width(call, slots):
            following[call.id] = own[-1]
        else:
            own.append(call)
    return following


def _by_lease(calls: Iterable[Call]) -> dict[str, list[Call]]:
    listed = defaultdict[str, list[Call]](list)
    for call in calls:
        for lease in call.leases:
            listed[lease].append(call)
    return listed


def sent_back_by(starter: Call, calls: Iterable[Call]) -> list[Call]:
    """The calls that go to the back because `starter` takes their task's turn."""
    return [
        call
        for call in calls
        if call.task == starter.task
        and call.stage in COMPETING
        and rank(call) > rank(starter)
        and not set(call.leases).isdisjoint(starter.leases)
    ]


def successor(
    holder: Call, calls: Iterable[Call], slots: Slots, pauses: Sequence[Pause], now: float
) -> str | None:
    """The task that would get one of the holder's slots if it rejoined the queue now."""
    share = (holder.share or 0) + now - holder.hold.started_at
    others, joined_at = [], now
    for call in calls:
        own_task = call.task == holder.task and call.stage == Stage.READY
        if own_task and (call.share or 0) > share:  # that job has held more, and would give way
            joined_at = min(joined_at, call.place.joined_at)
        elif call.id != holder.id:
            others.append(call)
    last = max((c.state.sequence for c in others if isinstance(c.state, Queued)), default=0)
    rejoined = holder.copy()
    rejoined.share = share
    rejoined.enter(Ready(joined_at, last + 1))
    # Its window is left out: a run that may not restart yet still yields only to a real waiter.
    rejoined.options = holder.options.given({"window": None})
    if blocks([*others, rejoined], slots, pauses, now)[holder.id] is None:
        return None
    ahead = [
        call
        for call in others
        if call.stage == Stage.READY
        and not hindrance(call, pauses, now)
        and rank(call) < rank(rejoined)
        and call.excludes(holder)
    ]
    return min(ahead, key=rank).task if ahead else None
