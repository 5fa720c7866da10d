"""After any change: let time pass, refill the fronts, and grant what has become free."""

from math import inf

from . import backlog, streaks
from .decision import Decision
from .endings import Ending, end_run, expire
from .queue import blocks, hindrance, place
from .records import Block, Call, Reason, Result, Stage, reached
from .window import window_from

GRANT_SECONDS = 5.0
_LONGEST_WAKE_GAP = 1800.0
#: An expired hold that nobody needs stays this long, so that a late renewal can still succeed.
EXPIRED_HOLD_KEPT = 24 * 3600.0
#: Rounds of promotion in one decision. A longer cascade is left to a sweeper.
_PROMOTION_ROUNDS = 4

Verdicts = dict[str, Block | None]


def settle(decision: Decision) -> Verdicts:
    """Bring the touched leases to rest, and say what blocks the calls still ready on them."""
    verdicts: Verdicts = {}
    rounds = 0
    while decision.touched:
        touched, decision.touched = list(decision.touched.values()), {}
        leases = {lease for call in touched for lease in call.leases}
        decision.load(leases)
        for call in list(decision.calls.values()):
            if call.id in decision.calls:
                _let_time_pass(decision, call)
        rounds += _refill(decision, touched, promote=rounds < _PROMOTION_ROUNDS)
        ready = [call for call in decision.calls.values() if call.stage == Stage.READY]
        decision.load(
            lease for call in ready if not leases.isdisjoint(call.leases) for lease in call.leases
        )
        verdicts = _grant(decision)
        # Every call that was read gets a new timer, so one that has run out is served first.
        for call in decision.calls.values():
            if reached(call.due_at, decision.now):
                call.due_at = None
                decision.touch(call)
    return verdicts


def conclude(decision: Decision) -> None:
    """The last step of every decision: settle, bring streaks up to date, set the timers."""
    settle(decision)
    verdicts = _verdicts(decision)
    for call in decision.calls.values():
        if call.deferred_since is None and (block := verdicts.get(call.id)):
            streaks.defer(decision, call, block)
    _follow_blockers(decision, verdicts)
    for call in decision.calls.values():
        _set_timer(decision, call)
        if reached(call.wake_at, decision.now) and decision.can_send(call.app):
            gap = max(call.grant_seconds, GRANT_SECONDS) * 2 ** min(call.wakes, 9)
            call.wake_at = decision.now + min(gap, _LONGEST_WAKE_GAP)
            call.wakes += 1
            decision.outbox.append(call)


def lose(decision: Decision, call: Call, why: str) -> None:
    end_run(decision, call, Ending(Result.LOST, why))


def _let_time_pass(decision: Decision, call: Call) -> None:
    now = decision.now
    if call.stage == Stage.RUNNING:
        kept = 0 if call.rerun or call.has_standby else EXPIRED_HOLD_KEPT
        if call.hold_expired(now - kept):
            lose(decision, call, "expired")
    elif reached(call.expires_at, now):
        expire(decision, call)
    elif call.stage == Stage.GRANTED and hindrance(call, decision.pauses, now):
        decision.move(call, Stage.READY)
    elif call.stage == Stage.GRANTED and reached(call.held_until, now):
        _lapse(decision, call)
    elif call.stage == Stage.ASLEEP and reached(call.not_before, now):
        decision.move(call, Stage.READY)
        backlog.file(decision, call)


def _lapse(decision: Decision, call: Call) -> None:
    decision.move(call, Stage.LAPSED)
    streaks.defer(decision, call, Block(Reason.NO_WORKER))
    # The calls behind it lapse too, or each one sent to a dead queue would idle the lease in turn.
    for lease in call.leases:
        for sibling in decision.claims(lease):
            if sibling.stage == Stage.READY and backlog.same_route(sibling, call):
                decision.move(sibling, Stage.LAPSED)
                sibling.reason = Reason.NO_WORKER
                sibling.wake_at = max(decision.now, sibling.quiet_until or 0)


def _refill(decision: Decision, touched: list[Call], *, promote: bool) -> bool:
    """Move backlog up in the lanes that these calls may have left. True if any moved."""
    moved = False
    seen = set()
    for member in touched:
        # Only a call that has been in a queue can have left room in one.
        if member.deferred_since is None or not member.task_id:
            continue
        for lease in member.leases:
            if (lane := backlog.lane_of(member, lease)) in seen:
                continue
            seen.add(lane)
            rising = backlog.next_up(decision, member, lease)
            decision.load(name for call in rising for name in call.leases)
            for call in rising:
                if promote:
                    backlog.promote(decision, call, member)
                    moved = True
                else:
                    decision.unfinished.add(call.id)
    return moved


def _verdicts(decision: Decision) -> Verdicts:
    if all(call.stage != Stage.READY for call in decision.calls.values()):
        return {}
    verdicts = blocks(decision.calls.values(), decision.slots, decision.pauses, decision.now)
    return {
        call_id: block
        for call_id, block in verdicts.items()
        if decision.loaded_leases.issuperset(decision.calls[call_id].leases)
    }


def _grant(decision: Decision) -> Verdicts:
    verdicts = _verdicts(decision)
    winners = [decision.calls[call_id] for call_id, block in verdicts.items() if block is None]
    for call in sorted(winners, key=place):
        if reached(call.expires_at, decision.now):
            expire(decision, call)
            continue
        _take_over(decision, call)
        decision.move(call, Stage.GRANTED)
        sent_at = max(decision.now, call.quiet_until or 0)
        call.held_until = sent_at + max(call.grant_seconds, GRANT_SECONDS)
        call.wake_at = sent_at if call.has_message else None
    return verdicts


def _take_over(decision: Decision, call: Call) -> None:
    """End the expired holds whose slots the call needs, and those of its own forerunners."""
    for lease in call.leases:
        taken = [c for c in decision.claims(lease) if c.stage in (Stage.RUNNING, Stage.GRANTED)]
        excess = len(taken) + 1 - decision.slots(lease)
        expired = [c for c in taken if c.hold_expired(decision.now)]
        for rank, holder in enumerate(sorted(expired, key=lambda c: c.held_until or 0)):
            if rank < excess or (holder.task, holder.lease_set) == (call.task, call.lease_set):
                lose(decision, holder, "expired")


def _follow_blockers(decision: Decision, verdicts: Verdicts) -> None:
    """Keep each streak's blocker, and the time charged to it, current between deferrals."""
    blocked: dict[str, Block] = {}
    deferred_now = [call.id for call, _ in reversed(decision.deferrals) if call.id in verdicts]
    for call_id in (*deferred_now, *verdicts):
        if block := verdicts[call_id]:
            blocked.setdefault(decision.calls[call_id].task, block)
    changed = {
        call.task
        for call_id in decision.calls.keys() | decision.stored_calls.keys()
        for call, other in [_before_and_after(decision, call_id)]
        if call.deferred_since is not None and call != other
    }
    changed.update(call.task for call, _ in decision.deferrals)
    decision.load_streaks(changed | blocked.keys())

    for task in changed | blocked.keys():
        if (streak := decision.streaks[task]) is None:
            continue
        if task in changed:
            streak.waiting = decision.waiting_count(task)
        if block := blocked.get(task):
            # "Yielded to backup" stays true for as long as backup is the blocker.
            same_reason = streak.reason == block.reason or (
                streak.reason == Reason.YIELDED and block.blocked_by
            )
            if not (same_reason and streak.blocked_by == block.blocked_by and streak.charged_from):
                streaks.charge_to(streak, block, decision.now)
        elif streak.charged_from is not None and streak.waiting <= sum(
            call.task == task and call.stage == Stage.GRANTED for call in decision.calls.values()
        ):
            streaks.charge_to(streak, None, decision.now)


def _before_and_after(decision: Decision, call_id: str) -> tuple[Call, Call | None]:
    if call_id in decision.calls:
        return decision.calls[call_id], decision.stored_calls.get(call_id)
    return decision.stored_calls[call_id], None


def _set_timer(decision: Decision, call: Call) -> None:
    now = decision.now
    if call.stage == Stage.RUNNING:
        call.due_at = call.held_until
        if call.hold_expired(now) and not (call.rerun or call.has_standby):
            call.due_at = (call.held_until or now) + EXPIRED_HOLD_KEPT
        return
    moments = [call.expires_at, call.held_until, call.not_before]
    if call.id in decision.unfinished:
        moments.append(now)
    if call.stage in (Stage.READY, Stage.GRANTED):
        if block := hindrance(call, decision.pauses, now):
            # The end of any one pause can change its lane's front.
            ends = (p.ends_at for p in decision.pauses if p.covers(call.task, call.leases))
            moments += [block.until, *ends]
        elif window := window_from(call.start_window):
            moments.append(window.next_change(now))
    call.due_at = min((m for m in moments if m is not None and m != inf), default=None)
