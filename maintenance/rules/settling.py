"""Runs a decision: its event first, then timers, backlogs, grants and streaks."""

from collections.abc import Callable
from math import inf
from typing import Generic, NamedTuple, TypeVar

from . import backlog, crowds, presuming, shares, streaks, throttling
from .calls import Call, Kind
from .decision import Changes, Decision, Effects, Source
from .endings import drop, expire, lose, send_soon
from .queue import Slots, blocks, hindrance, rank
from .rates import Rates, no_rates
from .records import EXPIRED, Block, Reason, StreakEnd, reached
from .stages import (
    CLAIMING,
    QUEUEING,
    Asleep,
    Granted,
    InBacklog,
    Lapsed,
    Ready,
    Running,
    Stage,
    Suspended,
    Throttled,
)
from .window import window_from

T = TypeVar("T")
GRANT_SECONDS = 5.0
_LONGEST_WAKE_GAP = 1800.0
#: An expired hold that nobody needs stays this long, so that a late renewal can still succeed.
EXPIRED_HOLD_KEPT = 24 * 3600.0
#: Rounds of promotion from backlogs in one decision. A longer cascade is left to a sweeper.
_PROMOTION_ROUNDS = 4

Verdicts = dict[str, Block | None]


class Outcome(NamedTuple, Generic[T]):
    """What a decision returns."""

    value: T  # what the event returned
    changes: Changes
    effects: Effects


def decide(
    event: Callable[[Decision], T],
    source: Source,
    slots: Slots,
    can_send: Callable[[str], bool],
    rates: Rates = no_rates,
) -> Outcome[T]:
    """The way into the rules. It reads only `source`, and writes nothing."""
    decision = Decision(source, slots, can_send, rates)
    value = event(decision)
    _touch_due(decision)
    verdicts = settle(decision)
    for call in decision.calls.all():
        # Backlogs are read by their task's count of deferred calls, so every filed call is one.
        if call.wait is None and (verdicts.get(call.id) or isinstance(call.state, InBacklog)):
            streaks.defer(decision, call, verdicts.get(call.id) or Block(Reason.QUEUED_BEHIND))
    crowds.set_apart(decision, verdicts)
    _follow_blockers(decision, verdicts)
    for call in decision.calls.all():
        call.due_at = _next_timer(decision, call)
        if reached(call.wake.wake_at, decision.now) and can_send(call.origin.app):
            _send(decision, call)
    # Calls that are granted together should reach the workers in their order.
    decision.effects.outbox.sort(key=lambda call: rank(call) if call.stage == Stage.GRANTED else ())
    changes = decision.changes
    changes.calls = [change for change in decision.calls.versions() if change[0] != change[1]]
    changes.streaks = decision.streaks.changed()
    return Outcome(value, changes, decision.effects)


def settle(decision: Decision) -> Verdicts:
    """Grant what has become free on the touched leases, and say what blocks the other calls."""
    calls = decision.calls
    rounds, (touched, leases) = 0, calls.take_touched()
    while True:
        calls.load(leases)
        for call in touched:
            crowds.read_own(decision, call)
        for call in calls.all():
            if call in calls:
                _apply_timers(decision, call)
        presuming.reconsider(decision)
        rounds += _refill(decision, touched, promote=rounds < _PROMOTION_ROUNDS)
        wanted = [call.claimed for call in calls.all() if call.stage in QUEUEING]
        calls.load(x for claimed in wanted if not leases.isdisjoint(claimed) for x in claimed)
        verdicts = _verdicts(decision)
        if verdicts and not throttling.apply_rates(decision, verdicts):
            _grant(decision, verdicts)
        _touch_due(decision)
        touched, leases = calls.take_touched()
        if not (touched or leases):
            return verdicts


def _touch_due(decision: Decision) -> None:
    """Every call that was read gets a new timer, so one that has run out is served first."""
    for call in decision.calls.all():
        if reached(call.due_at, decision.now):
            call.due_at = None
            decision.calls.touch(call)


def _apply_timers(decision: Decision, call: Call) -> None:
    now, state = decision.now, call.state
    if isinstance(state, Running):
        if _removal_time(call) <= now:
            lose(decision, call, EXPIRED)
    elif isinstance(state, Suspended):
        if state.suspended_until <= now:
            drop(decision, call, StreakEnd.DISABLED)
    elif reached(call.expires_at, now):
        expire(decision, call)
    elif isinstance(state, Granted) and hindrance(call, decision.pauses, now):
        decision.calls.move(call, Ready(*call.place))
    elif isinstance(state, Granted) and state.granted_until <= now:
        _lapse(decision, call)
    elif isinstance(state, Asleep) and state.asleep_until <= now:
        decision.calls.move(call, Ready(*call.place))
        backlog.file(decision, call)


def _removal_time(call: Call) -> float:
    hold = call.hold
    if hold.rerun or hold.has_standby or hold.from_backup:
        return hold.held_until
    # No later run takes over a hold that has no slot, so its task would look failed all day.
    return hold.held_until + (EXPIRED_HOLD_KEPT if call.plain_leases else call.options.lease_ttl)


def _lapse(decision: Decision, call: Call) -> None:
    decision.calls.move(call, Lapsed(*call.place))
    reason = Reason.RATE_LIMITED if call.wake.rate_gap_seconds else Reason.NO_WORKER
    streaks.defer(decision, call, Block(reason))
    # The calls behind it lapse too, or each one sent to a dead queue would idle the lease in turn.
    for lease in call.leases:
        for sibling in decision.calls.claiming(lease):
            if sibling.stage == Stage.READY and backlog.same_route(sibling, call):
                decision.calls.move(sibling, Lapsed(*sibling.place))
                send_soon(decision, sibling)


def _refill(decision: Decision, touched: list[Call], *, promote: bool) -> bool:
    """Move filed calls up where these calls may have left room. True if any moved."""
    moved = False
    seen: set[str] = set()
    expired = [call for call in decision.calls.all() if call.hold_expired(decision.now)]
    # A plain call's going can make room in the head of another task, which shares that lease.
    plain = {lease for call in touched for lease in call.plain_leases}
    sharing = [c for c in decision.calls.all() if c.wait and not plain.isdisjoint(c.shared)]
    for member in (*touched, *expired, *(c for c in sharing if c.stage == Stage.READY)):
        # A call that goes straight to its leases leaves no room behind it.
        stays = member in decision.calls and member.stage in CLAIMING
        passing = stays and not member.wait and member not in expired
        if passing or member.kind == Kind.INLINE:
            continue
        for call in backlog.rising(decision, member, seen):
            if not promote:
                decision.calls.unfinished.add(call.id)
            elif isinstance(call.state, InBacklog):
                backlog.promote(decision, call, member)
                moved = True
    return moved


def _verdicts(decision: Decision) -> Verdicts:
    calls = decision.calls
    known = {c.id: c for c in calls.all() if c.stage in QUEUEING and calls.are_loaded(c.claimed)}
    everyone = blocks(calls.all(), decision.slots, decision.pauses, decision.now) if known else {}
    verdicts = {call_id: block for call_id, block in everyone.items() if call_id in known}
    # Shared holders are read only when nothing else stops a plain call.
    wanted = (x for i, block in verdicts.items() if not block for x in known[i].plain_leases)
    if crowds.read_further(decision, verdicts) or any(
        calls.load_shared_holder(lease, decision.now) for lease in wanted
    ):
        return _verdicts(decision)
    return verdicts


def _grant(decision: Decision, verdicts: Verdicts) -> None:
    winners = [c for c in decision.calls.all() if c.id in verdicts and verdicts[c.id] is None]
    granted = []
    for call in sorted(winners, key=rank):
        if reached(call.expires_at, decision.now):
            expire(decision, call)
            continue
        if backlog.hold_back_wake(decision, call):
            continue
        _take_over(decision, call)
        shares.note_grant(decision, call)
        sent_at = max(decision.now, call.wake.quiet_until or 0)
        until = sent_at + max(call.wake.grant_seconds, GRANT_SECONDS)
        decision.calls.move(call, Granted(*call.place, until))
        if call.has_message:
            send_soon(decision, call)
        granted.append(call)
    for call in granted:
        presuming.presume_start(decision, call)


def _take_over(decision: Decision, call: Call) -> None:
    """End the expired holds that are in the call's way, and those of its own task and leases."""
    for lease in call.leases:
        claims = decision.calls.claiming(lease)
        shared = lease in call.shared
        taken = []
        for other in claims:
            if (lease in other.shared) != shared and other.hold_expired(decision.now):
                lose(decision, other, EXPIRED)
            elif other.stage in (Stage.RUNNING, Stage.GRANTED):
                taken.append(other)
        excess = 0 if shared else len(taken) + 1 - decision.slots(lease)
        expired = [c for c in taken if c.hold_expired(decision.now)]
        for position, holder in enumerate(sorted(expired, key=lambda c: c.hold.held_until)):
            if position < excess or (holder.task, holder.lease_set) == (call.task, call.lease_set):
                lose(decision, holder, EXPIRED)


def _blocks_by_task(
    calls: dict[str, Call], deferred: list[Call], verdicts: Verdicts
) -> dict[str, Block]:
    blocked: dict[str, Block] = {}
    for call_id in (*(call.id for call in reversed(deferred)), *verdicts):
        if (block := verdicts.get(call_id)) and not calls[call_id].distant:
            blocked.setdefault(calls[call_id].task, block)
    # Few decisions read a distant call, so no one blocker would stay true of it.
    for call in calls.values():
        if call.distant and call.id in verdicts:
            blocked.setdefault(call.task, Block(Reason.QUEUED_BEHIND))
    return blocked


def _is_news(before: Call | None, after: Call | None) -> bool:
    as_presumed = before and after and before.presumed and after.stage == Stage.RUNNING
    return before != after and not as_presumed


def _follow_blockers(decision: Decision, verdicts: Verdicts) -> None:
    """Keep each streak's blocker, and the time charged to it, current between deferrals."""
    calls = {call.id: call for call in decision.calls.all()}
    deferred = [call for call, _ in decision.effects.deferrals]
    blocked = _blocks_by_task(calls, deferred, verdicts)
    versions = (v for change in decision.calls.versions() if _is_news(*change) for v in change)
    changed = {call.task for call in (*deferred, *versions) if call and call.wait}
    decision.streaks.load(changed | blocked.keys())

    for task in changed | blocked.keys():
        if (streak := decision.streaks.get(task)) is None:
            continue
        if task in changed:
            streak.waiting = decision.streaks.waiting_count(task)
        if block := blocked.get(task):
            # "Yielded to backup" stays true for as long as backup is the blocker.
            same_reason = streak.reason == block.reason or (
                streak.reason == Reason.YIELDED and block.blocked_by
            )
            if not (same_reason and streak.blocked_by == block.blocked_by and streak.charged_from):
                streaks.charge_to(streak, block, decision.now)
        elif streak.charged_from is not None and streak.waiting <= sum(
            call.task == task and call.stage == Stage.GRANTED and not call.presumed
            for call in calls.values()
        ):
            streaks.charge_to(streak, None, decision.now)


def _next_timer(decision: Decision, call: Call) -> float | None:
    now, state = decision.now, call.state
    if isinstance(state, Running):
        return state.held_until if state.held_until > now else _removal_time(call)
    if isinstance(state, Suspended):
        return state.suspended_until
    moments = [call.expires_at]
    if isinstance(state, Asleep):
        moments.append(state.asleep_until)
    elif isinstance(state, Granted):
        moments.append(state.granted_until)
    elif isinstance(state, Throttled):
        moments.append(state.throttled_until)
    elif call.id in decision.calls.unfinished:
        moments.append(now)
    if isinstance(state, Ready | Granted):
        if block := hindrance(call, decision.pauses, now):
            # The end of any one pause can change which calls are in the head.
            ends = (p.ends_at for p in decision.pauses if p.covers(call.task, call.leases))
            moments += [block.until, *ends]
        elif window := window_from(call.options.window):
            moments.append(window.next_change(now))
    return min((m for m in moments if m is not None and m != inf), default=None)


def _send(decision: Decision, call: Call) -> None:
    """Put the call in the outbox, and set when to send it again should this attempt be lost."""
    wake = call.wake
    # Each wake spends a token of Celery's rate limit, so one is not resent while it awaits its own.
    gap = max(wake.grant_seconds, 2 * wake.rate_gap_seconds, GRANT_SECONDS)
    again_at = decision.now + min(gap * 2 ** min(wake.wakes, 9), _LONGEST_WAKE_GAP)
    call.wake = wake._replace(wake_at=again_at, wakes=wake.wakes + 1)
    decision.effects.outbox.append(call)
