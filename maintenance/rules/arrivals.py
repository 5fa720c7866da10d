"""What happens when a call turns up: it starts, it waits, or it is not needed."""

from dataclasses import dataclass
from typing import NamedTuple

from . import backlog, streaks
from .decision import Decision, copy_of
from .endings import drop, rejoin
from .limits import WAITING_CALLS_PER_TASK, LimitError
from .queue import hindrance, restamped
from .records import WAITING, Block, Call, Kind, Reason, Result, Stage
from .settling import lose, settle

LINEAGE_LENGTH = 16
_FIRST_LONG_GRANT = 600.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Arrival:
    call: Call
    woken_at: float | None = None  # when the wake that brought it was sent
    redelivered: bool = False  # Celery, and not a wake that we sent twice, asks for a run
    may_wait: bool = True
    patience: float | None = None  # an inline waiter counts as dead after this long in silence
    merge: bool = False
    min_interval: float | None = None
    quiet_seconds: float = 0

    def may_repeat(self, token: str) -> bool:
        """Whether this message may run the call again if the hold with that token is lost."""
        # Tokens begin alike for a message and its bounces, which may have taken a hold unawares.
        return self.redelivered or token[:LINEAGE_LENGTH] == self.call.token[:LINEAGE_LENGTH]


class Started(NamedTuple):
    call: Call


class Waiting:
    """If that counts as a deferral, it is among the decision's."""


class Skipped(NamedTuple):
    why: str | None  # None if the call's Celery state is not this message's to change


Verdict = Started | Waiting | Skipped


def arrive(decision: Decision, arrival: Arrival) -> Verdict:
    new = copy_of(arrival.call)
    decision.load(new.leases)
    known = decision.call(new.id)
    if known is None:
        if _has_ended(decision, arrival):
            return Skipped(None)
        return _join(decision, arrival, new)
    if known.stage == Stage.RUNNING:
        if known.token == new.token:  # the reply to this arrival's first commit was lost
            return Started(known)
        if arrival.may_repeat(known.token):
            known.rerun = known.has_message = True
            decision.touch(known)
        return Skipped(None)
    if known.stage in (Stage.DROPPED, Stage.STANDBY):
        return Skipped(None)
    streaks.recall(decision, known, new.token)
    return _return(decision, arrival, known)


def _has_ended(decision: Decision, arrival: Arrival) -> bool:
    if arrival.call.kind == Kind.INLINE:
        return False
    results = decision.source.results(arrival.call.id)
    if not results:
        return arrival.woken_at is not None  # it was dropped after this wake had been sent
    last = results[-1]
    return not (last.result in (Result.LOST, Result.REQUEUED) and arrival.may_repeat(last.token))


def _join(decision: Decision, arrival: Arrival, call: Call) -> Verdict:
    tick = call.kind == Kind.TICK
    if tick and arrival.min_interval:
        started_after = decision.now - arrival.min_interval
        if decision.source.twin_succeeded(call.task, call.twin, started_after):
            return Skipped("not needed: its twin ran within min_interval")
    if tick or arrival.merge:
        twins = _living_twins(decision, call)
        if waiting := _twin_to_join(call, twins):
            for twin in twins:
                if tick and twin.stage == Stage.EXPIRED and twin is not waiting:
                    decision.remove(twin)
            if tick and not waiting.yielded:
                _replace(decision, waiting, call)
                return _try_to_start(decision, arrival, call, deferral=True)
            return _merge(decision, call, waiting)
        if tick and (running := [c for c in twins if c.stage == Stage.RUNNING]):
            return _stand_by(decision, call, running, twins)
    rejoin(decision, call)
    verdict = _try_to_start(decision, arrival, call, deferral=True)
    if isinstance(verdict, Waiting) and decision.waiting_count(call.task) > WAITING_CALLS_PER_TASK:
        raise LimitError(
            f"{call.task} cannot be deferred: the limit is "
            f"{WAITING_CALLS_PER_TASK:,} waiting calls per task."
        )
    return verdict


def _return(decision: Decision, arrival: Arrival, call: Call) -> Verdict:
    """A wake, a duplicate message or an inline waiter's poll, for a call that waits."""
    came_for_its_turn = call.stage in (Stage.GRANTED, Stage.LAPSED)
    if arrival.woken_at is not None:
        _learn_delay(call, decision.now - arrival.woken_at, arrival.call.grant_seconds)
    if call.stage == Stage.GRANTED:
        call.held_until = decision.now + call.lease_ttl  # however late: nobody has taken it
    elif call.stage == Stage.LAPSED:
        decision.move(call, Stage.READY)
    decision.touch(call)
    counts = came_for_its_turn and call.kind != Kind.INLINE
    return _try_to_start(decision, arrival, call, deferral=counts)


def _learn_delay(call: Call, delay: float, at_least: float) -> None:
    # A delay may be one outage rather than a slow queue, so a long grant has to be earned in steps.
    growth = 4 if call.stage == Stage.LAPSED else 1
    longest = max(_FIRST_LONG_GRANT, growth * call.grant_seconds)
    call.grant_seconds = max(at_least, min(2 * delay, longest))


def _try_to_start(decision: Decision, arrival: Arrival, call: Call, *, deferral: bool) -> Verdict:
    expires_at = call.expires_at
    first_time = call.id not in decision.stored_calls
    if first_time or arrival.patience:
        # Celery has just found it unexpired; only time spent parked is ours to judge.
        call.expires_at = None
    block = settle(decision).get(call.id)
    if call.stage == Stage.GRANTED:
        call.expires_at = expires_at
        _start(decision, call, arrival.call)
        return Started(call)
    if call.stage not in WAITING or call.id not in decision.calls:
        return Skipped(None)

    call.expires_at = decision.now + arrival.patience if arrival.patience else expires_at
    call.has_message = call.kind != Kind.INLINE
    if not deferral:
        return Waiting()
    streaks.defer(decision, call, block or _known_block(decision, call))
    if not arrival.may_wait:
        give_up(decision, call)
    elif first_time:
        call.quiet_until = decision.now + arrival.quiet_seconds if arrival.quiet_seconds else None
        if call.stage == Stage.READY:
            backlog.file(decision, call)
    return Waiting()


def give_up(decision: Decision, call: Call) -> None:
    streaks.turn_away(decision, call)
    decision.remove(call)


def _start(decision: Decision, call: Call, runner: Call) -> None:
    now = decision.now
    for sibling in restamped(call, decision.calls.values()):
        sibling.joined_at = now
        decision.touch(sibling)
    decision.move(call, Stage.RUNNING)
    call.turn, call.started_at, call.quiet_until = decision.next_turn(), now, None
    call.token, call.host, call.pid = runner.token, runner.host, runner.pid
    call.worker, call.max_hold, call.lease_ttl = runner.worker, runner.max_hold, runner.lease_ttl
    call.held_until, call.grant_seconds = now + call.lease_ttl, runner.grant_seconds


def _known_block(decision: Decision, call: Call) -> Block:
    """The block of a call that is not in a lease's queue."""
    if call.stage == Stage.ASLEEP:
        return Block(call.reason)
    if block := hindrance(call, decision.pauses, decision.now):
        return block
    streak = decision.streak(call.task)
    return Block(streak.reason, streak.blocked_by) if streak else Block(Reason.QUEUED_BEHIND)


def _living_twins(decision: Decision, call: Call) -> list[Call]:
    for twin in decision.twins(call):
        if twin.hold_expired(decision.now):
            lose(decision, twin, "expired")
    return decision.twins(call)


def _twin_to_join(call: Call, twins: list[Call]) -> Call | None:
    waiting = sorted(
        (twin for twin in twins if twin.stage in WAITING),
        key=lambda twin: (twin.stage == Stage.EXPIRED, twin.turn),
    )
    if call.kind == Kind.TICK:
        return next((t for t in waiting if t.kind == Kind.TICK or t.yielded), None)
    # Work that has begun may already be past what the new call is about.
    return next((t for t in waiting if t.has_message and not t.yielded), None)


def _replace(decision: Decision, old: Call, tick: Call) -> None:
    """The tick takes the place of the one that waits, and its grant if it has one."""
    tick.joined_at, tick.turn, tick.reason = old.joined_at, old.turn, old.reason
    tick.deferred_since, tick.waiting_since = old.deferred_since, old.waiting_since
    tick.grant_seconds = max(tick.grant_seconds, old.grant_seconds)
    if old.stage in (Stage.GRANTED, Stage.ASLEEP, Stage.BACKLOG):
        decision.move(tick, Stage(old.stage))
        tick.lane, tick.not_before = old.lane, old.not_before
    else:
        decision.move(tick, Stage.READY)
    drop(decision, old, f"replaced by {tick.task_id}")


def _merge(decision: Decision, call: Call, twin: Call) -> Verdict:
    if twin.expires_at is not None:
        twin.expires_at = call.expires_at and max(call.expires_at, twin.expires_at)
    decision.touch(twin)
    block = settle(decision).get(twin.id)
    if twin.in_streak and twin.stage != Stage.GRANTED:
        streaks.defer(decision, twin, block or _known_block(decision, twin))
    return Skipped(f"merged into {twin.task_id}")


def _stand_by(decision: Decision, tick: Call, running: list[Call], twins: list[Call]) -> Verdict:
    for earlier in twins:
        if earlier.stage == Stage.STANDBY:
            drop(decision, earlier, f"replaced by {tick.task_id}")
    for twin in running:
        twin.has_standby = True
    tick.has_message = True
    decision.move(tick, Stage.STANDBY)
    return Waiting()
