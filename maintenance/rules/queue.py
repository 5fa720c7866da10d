"""Earliest deadline first: who may start, and what stops the others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .records import Block, Call, Pause, Reason, Stage
from .window import window_from

Slots = Callable[[str], int]


def place(call: Call) -> tuple[bool, float, int, str]:
    """One order for all leases, so that reservations can never wait on each other in a ring."""
    # A nested call goes first: the reservations ahead of it may be waiting for its outer hold.
    return (not call.outer_leases, call.deadline, call.turn, call.id)


def hindrance(call: Call, pauses: Sequence[Pause], now: float) -> Block | None:
    """What keeps a call from starting even when its leases are free."""
    # A nested call is part of running work, which a pause lets finish.
    if pauses and not call.outer_leases:
        ends = [pause.ends_at for pause in pauses if pause.covers(call.task, call.leases)]
        if ends:
            return Block(Reason.PAUSED, until=max(ends))
    window = window_from(call.start_window)
    if window and not window.is_open(now):
        return Block(Reason.OUTSIDE_WINDOW, until=window.next_change(now))
    return None


def blocks(
    calls: Iterable[Call], slots: Slots, pauses: Sequence[Pause], now: float
) -> dict[str, Block | None]:
    """For each ready call, what blocks it, or None if it has a slot of every lease.

    The answer for a call is right if `calls` has everything that claims one of its leases.
    """
    present = sorted((call for call in calls if not call.hold_expired(now)), key=place)
    verdicts = {c.id: hindrance(c, pauses, now) for c in present if c.stage == Stage.READY}
    holders, promised, waiters = (defaultdict[str, list[Call]](list) for _ in range(3))
    listings: dict[str, dict[str, list[Call]]] = {
        Stage.RUNNING: holders,
        Stage.GRANTED: promised,
        Stage.READY: waiters,
    }
    for call in present:
        if call.stage in listings and not verdicts.get(call.id):
            for lease in call.leases:
                listings[call.stage][lease].append(call)

    for lease, queue in waiters.items():
        not_running = slots(lease) - len(holders[lease])
        free = max(0, not_running - len(promised[lease]))
        if not_running > 0:
            block = Block(Reason.QUEUED_BEHIND, (promised[lease] or queue)[0].task)
        else:
            block = Block(Reason.LEASE_HELD, min(holders[lease], key=lambda c: c.turn).task)
        for call in queue[free:]:
            earlier = verdicts[call.id]
            if earlier is None or earlier.reason != Reason.LEASE_HELD:
                verdicts[call.id] = block
    return verdicts


def restamped(starter: Call, calls: Iterable[Call]) -> list[Call]:
    """The calls that go to the back because `starter` has taken their task's turn."""
    return [
        call
        for call in calls
        if call.task == starter.task
        and call.stage in (Stage.READY, Stage.LAPSED)
        and place(call) > place(starter)
        and not set(call.leases).isdisjoint(starter.leases)
    ]


def successor(
    holder: Call, calls: Iterable[Call], slots: Slots, pauses: Sequence[Pause], now: float
) -> str | None:
    """The task that would get one of the holder's slots if it rejoined the queue now."""
    others = [call for call in calls if call.id != holder.id]
    last_turn = max((call.turn for call in others), default=0)
    # Without its window: a run that may not restart yet still gives way only to a real waiter.
    rejoined = replace(
        holder, stage=Stage.READY, joined_at=now, turn=last_turn + 1, start_window=""
    )
    if blocks([*others, rejoined], slots, pauses, now)[holder.id] is None:
        return None
    ahead = [
        call
        for call in others
        if call.stage == Stage.READY
        and not hindrance(call, pauses, now)
        and place(call) < place(rejoined)
        and not set(call.leases).isdisjoint(holder.leases)
    ]
    return min(ahead, key=place).task if ahead else None
