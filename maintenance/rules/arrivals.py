"""What happens when a call turns up: it starts, it waits, or it is not needed."""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from . import backlog, job_states, presuming, streaks, throttling
from .calls import Call, Kind
from .decision import Decision, Source
from .digests import digest
from .endings import REPLACED, drop, give_up, join, keep_quiet, lose, note_dropped
from .limits import WAITING_CALLS_PER_TASK, LimitError
from .queue import hindrance
from .records import EXPIRED, Block, Reason, Result, Streak, reached
from .settling import settle
from .stages import (
    QUEUEING,
    WAITING,
    WAKING,
    Asleep,
    Granted,
    InBacklog,
    Ready,
    Running,
    Stage,
    Standby,
)

#: A token begins with this many characters that identify the message it was made for.
MESSAGE_KEY_LENGTH = 16
_FIRST_LONG_GRANT = 600.0
_terms = attrgetter("options", "job", "lease_set", "shared")


class Process(NamedTuple):
    """Where a call runs if it starts."""

    host: str
    pid: int
    worker: str = ""


class Delivery(NamedTuple):
    """Which message has brought a call."""

    key: str = ""  # the same for a message, its redeliveries and its bounces
    woken_at: float | None = None  # when it was sent, if it is a wake
    #: The broker shows that this is no copy of an earlier message with the same call id.
    distinct: bool = False
    #: Celery may have asked for this message again, or we have bounced it.
    again: bool = False
    #: We sent this copy, so Celery has not looked at its `expires`.
    resent: bool = False
    #: A look without locks found the call's start presumed.
    presumed: bool = False

    def made(self, token: str) -> bool:
        return token[:MESSAGE_KEY_LENGTH] == self.key

    def may_repeat(self, token: str) -> bool:
        """Whether this message runs the call again if the hold with that token is lost."""
        # Of the wakes, only the one that took the hold: the others are copies that we sent.
        return self.woken_at is None or (self.again and self.made(token))


@dataclass(slots=True, kw_only=True)
class Arrival:
    """A call that asks to start now. The answer is a `Verdict`."""

    call: Call
    process: Process
    delivery: Delivery = Delivery()  # noqa: RUF009
    #: For a call sent by hand: the id of the scheduled job that it belongs to, if that exists.
    possible_job: str = ""
    may_wait: bool = True
    patience: float | None = None  # an inline waiter counts as dead after this long in silence
    merge: bool = False
    quiet_seconds: float = 0  # if it is parked, its wake waits this long for its DEFERRED state


class Started(NamedTuple):
    call: Call


class Waiting(NamedTuple):
    call: Call
    streak: Streak | None  # None for a tick on standby
    now: float = 0


class Skipped(NamedTuple):
    why: str | None  # None for a copy of a message, which changes nothing


Verdict = Started | Waiting | Skipped


def is_copy(source: Source, known: Call | None, call_id: str, delivery: Delivery) -> bool:
    """Whether a message only repeats an earlier one, and so has nothing to run or to change."""
    if known is None:
        runs = source.results(call_id)
        if delivery.distinct:
            runs = [run for run in runs if delivery.made(run.token)]
        if not runs:
            # A wake for an unknown call: the call was dropped after the wake had been sent.
            return delivery.woken_at is not None and not delivery.distinct
        unfinished = runs[-1].result in (Result.LOST, Result.REQUEUED)
        return not (unfinished and delivery.may_repeat(runs[-1].token))
    if known.stage == Stage.RUNNING:
        return not (delivery.distinct or delivery.may_repeat(known.token))
    set_aside = (Stage.DROPPED, Stage.STANDBY, Stage.SUSPENDED, Stage.RESTORED)
    return known.stage in set_aside and not delivery.distinct


def identified(decision: Decision, arrival: Arrival) -> Call:
    """A copy of the arriving call, with its job settled."""
    call = arrival.call.copy()
    call.arrived_at = decision.now
    if arrival.possible_job and (scheduled := decision.source.job_state(arrival.possible_job)):
        call.job = scheduled.job
    return call


def arrive(decision: Decision, arrival: Arrival) -> Verdict:
    new, delivery = identified(decision, arrival), arrival.delivery
    if delivery.presumed and (started := _start_as_presumed(decision, arrival, new)):
        return started
    decision.calls.load(new.leases)
    known = decision.calls.get(new.id)
    if known and _is_another_call(known, delivery):
        new.id = f"{digest(new.id, delivery.key)}:0"
        known = decision.calls.get(new.id)
        delivery = delivery._replace(distinct=known is None)
    if known and known.stage == Stage.RUNNING and known.token == new.token:
        return Started(known)  # the reply to this arrival's first commit was lost
    if new.kind != Kind.INLINE and is_copy(decision.source, known, new.id, delivery):
        return Skipped(None)
    if known is None:
        return _join(decision, arrival, new)
    if known.stage == Stage.RUNNING:
        known.amend(rerun=True)
        known.has_message = True
        decision.calls.touch(known)
        return Skipped(None)
    if known.stage not in WAITING:
        return Skipped(None)
    streaks.repeat_announcement(decision, known, new.token)
    return _arrive_again(decision, arrival, known, new)


def _start_as_presumed(decision: Decision, arrival: Arrival, current: Call) -> Started | None:
    """None if anything has changed since the grant, such as the task's code."""
    call, now = decision.calls.get(current.id), decision.now
    if not (call and call.presumed) or reached(call.due_at, now):
        return None
    same = _terms(call) == _terms(current) and not any(map(decision.rates, call.leases))
    if not same or hindrance(call, decision.pauses, now):
        return None
    call.enter(_hold(decision, call, arrival))
    call.token, call.wake = current.token, current.wake
    return Started(call)


def _is_another_call(known: Call, delivery: Delivery) -> bool:
    awaited = delivery.woken_at is not None and known.stage in WAITING
    return delivery.distinct and not (awaited or delivery.made(known.token))


def _join(decision: Decision, arrival: Arrival, call: Call) -> Verdict:
    tick = call.kind == Kind.TICK
    job_states.note_arrival(decision, call)
    if _expired_on_the_way(decision, arrival.delivery, call):
        return Skipped(EXPIRED)
    if tick and _too_soon(decision, call):
        note_dropped(decision, call)
        return Skipped("not needed: its twin ran within min_interval")
    if tick or arrival.merge:
        twins = living_twins(decision, call)
        if waiting := _twin_to_join(call, twins):
            for twin in twins if tick else ():
                if twin.stage == Stage.EXPIRED and twin is not waiting:
                    decision.calls.remove(twin)
            if tick and not waiting.yielded:
                _replace(decision, waiting, call)
                return _try_to_start(decision, arrival, call, deferral=True, newly_queued=True)
            return _merge(decision, call, waiting)
        if tick and (running := [c for c in twins if c.stage == Stage.RUNNING]):
            return _stand_by(decision, call, running, twins)
    join(decision, call)
    verdict = _try_to_start(decision, arrival, call, deferral=True, newly_queued=True)
    if isinstance(verdict, Waiting):
        _check_limit(decision, call.task)
    return verdict


def _too_soon(decision: Decision, tick: Call) -> bool:
    """Counted from the twin's arrival: from its start, a wait would cost the next period's tick."""
    if not tick.options.min_interval:
        return False
    arrived_after = decision.now - tick.options.min_interval
    return decision.source.twin_succeeded(tick.task, tick.origin.twin, arrived_after)


def _expired_on_the_way(decision: Decision, delivery: Delivery, call: Call) -> bool:
    if not delivery.resent or call.expires_at is None or call.expires_at > decision.now:
        return False
    # A call that started in time has to be finished.
    return delivery.distinct or not decision.source.results(call.id)


def _check_limit(decision: Decision, task: str) -> None:
    if decision.streaks.waiting_count(task) > WAITING_CALLS_PER_TASK:
        raise LimitError(
            f"{task} cannot be deferred: the limit is "
            f"{WAITING_CALLS_PER_TASK:,} waiting calls per task."
        )


def _arrive_again(decision: Decision, arrival: Arrival, call: Call, current: Call) -> Verdict:
    """A wake, a repeated message or an inline waiter's poll, for a call that waits."""
    calls = decision.calls
    came_for_its_turn = call.stage in WAKING
    # A wake that Celery held back says nothing about its queue, and must keep no lease idle.
    if (woken_at := arrival.delivery.woken_at) is not None and not current.wake.rate_gap_seconds:
        _learn_delay(call, decision.now - woken_at)
    # A deploy may have changed the task since the call was parked. The present code decides.
    calls.touch(before := call.copy())
    call.options, call.job = current.options, current.job
    call.lease_set, call.shared = current.lease_set, current.shared
    call.wake = call.wake._replace(rate_gap_seconds=current.wake.rate_gap_seconds)
    moved = (call.lease_set, call.shared) != (before.lease_set, before.shared) or (
        call.job.id != before.job.id and call.stage != Stage.GRANTED
    )
    if call.stage == Stage.LAPSED or (moved and call.stage != Stage.ASLEEP):
        calls.move(call, Ready(*call.place))
    elif call.stage == Stage.GRANTED:
        # However late the wake is, nobody has taken the grant away.
        call.amend(granted_until=decision.now + call.options.lease_ttl)
    calls.touch(call)
    counts = came_for_its_turn and call.kind != Kind.INLINE
    verdict = _try_to_start(decision, arrival, call, deferral=counts, newly_queued=moved)
    if before.stage == Stage.LAPSED and call.stage in QUEUEING and call.wake.rate_gap_seconds:
        # This wake has spent the token. With the next one at hand, its grant will be claimed.
        until = decision.now + call.wake.rate_gap_seconds
        calls.move(call, Asleep(*call.place, until, Reason.RATE_LIMITED))
    return verdict


def _learn_delay(call: Call, delay: float) -> None:
    # A delay may be one outage rather than a slow queue, so a long grant has to be earned in steps.
    growth = 4 if call.stage == Stage.LAPSED else 1
    longest = max(_FIRST_LONG_GRANT, growth * call.wake.grant_seconds)
    call.wake = call.wake._replace(grant_seconds=min(2 * delay, longest))


def _try_to_start(
    decision: Decision, arrival: Arrival, call: Call, *, deferral: bool, newly_queued: bool
) -> Verdict:
    decision.arriving, expires_at = call.id, call.expires_at
    first_time = decision.calls.as_stored(call.id) is None
    if first_time or arrival.patience:
        # Celery has just found it unexpired; only time spent parked is ours to judge.
        call.expires_at = None
    block = settle(decision).get(call.id)
    if newly_queued and arrival.may_wait and call.stage in QUEUEING:
        backlog.file(decision, call)
        block = settle(decision).get(call.id) or block
    if call.stage == Stage.GRANTED:
        call.expires_at = expires_at
        _start(decision, call, arrival)
        return Started(call)
    if call.stage not in WAITING or call not in decision.calls:
        return Skipped(None)

    call.expires_at = decision.now + arrival.patience if arrival.patience else expires_at
    call.has_message = call.kind != Kind.INLINE
    if deferral:
        streaks.defer(decision, call, block or _known_block(decision, call))
    if not arrival.may_wait:
        give_up(decision, call)
    if first_time:
        keep_quiet(decision, call, arrival.quiet_seconds)
    return Waiting(call, decision.streaks.get(call.task), decision.now)


def _start(decision: Decision, call: Call, arrival: Arrival) -> None:
    presuming.take_turn(decision, call)
    decision.calls.move(call, _hold(decision, call, arrival))
    throttling.note_start(decision, call)
    call.token, call.wake = arrival.call.token, arrival.call.wake


def _hold(decision: Decision, call: Call, arrival: Arrival) -> Running:
    now = decision.now
    return Running(decision.next_number(), *arrival.process, now, now + call.options.lease_ttl)


def _known_block(decision: Decision, call: Call) -> Block:
    """What blocks a call that does not compete for its leases yet."""
    if isinstance(call.state, Asleep):
        return Block(call.state.reason)
    if block := hindrance(call, decision.pauses, decision.now):
        return block
    streak = decision.streaks.get(call.task)
    return Block(streak.reason, streak.blocked_by) if streak else Block(Reason.QUEUED_BEHIND)


def living_twins(decision: Decision, call: Call) -> list[Call]:
    for twin in decision.calls.twins(call):
        if twin.hold_expired(decision.now):
            lose(decision, twin, EXPIRED)
    return decision.calls.twins(call)


def _twin_to_join(call: Call, twins: list[Call]) -> Call | None:
    # An operator may yet drop a restored call, so nothing new may depend on it.
    waiting = sorted(
        (twin for twin in twins if twin.stage in WAITING and twin.stage != Stage.RESTORED),
        key=lambda twin: (twin.stage == Stage.EXPIRED, twin.place.sequence),
    )
    if call.kind == Kind.TICK:
        return next((t for t in waiting if t.kind == Kind.TICK or t.yielded), None)
    # Work that has begun may already be past what the new call is about.
    return next((t for t in waiting if t.has_message and not t.yielded), None)


def _replace(decision: Decision, old: Call, tick: Call) -> None:
    """The tick takes the place of the one that waits, and its grant if the leases are the same."""
    tick.wait, tick.share, tick.newcomer = old.wait, old.share, old.newcomer
    tick.wake = tick.wake._replace(grant_seconds=old.wake.grant_seconds)
    same_leases = backlog.job_key(tick) == backlog.job_key(old)
    keeps_stage = isinstance(old.state, Asleep) or (
        same_leases and isinstance(old.state, Granted | InBacklog)
    )
    decision.calls.move(tick, old.state if keeps_stage else Ready(*old.place))
    if tick.stage == Stage.GRANTED:
        tick.amend(granted_until=decision.now + tick.options.lease_ttl)
    drop(decision, old, f"{REPLACED}{tick.origin.task_id}")


def _merge(decision: Decision, call: Call, twin: Call) -> Verdict:
    if twin.expires_at is not None:
        twin.expires_at = call.expires_at and max(call.expires_at, twin.expires_at)
    decision.calls.touch(twin)
    block = settle(decision).get(twin.id)
    if twin.in_streak and twin.stage != Stage.GRANTED:
        streaks.defer(decision, twin, block or _known_block(decision, twin))
    note_dropped(decision, call)
    return Skipped(f"merged into {twin.origin.task_id}")


def _stand_by(decision: Decision, tick: Call, running: list[Call], twins: list[Call]) -> Verdict:
    for earlier in twins:
        if earlier.stage == Stage.STANDBY:
            drop(decision, earlier, f"{REPLACED}{tick.origin.task_id}")
    for twin in running:
        twin.amend(has_standby=True)
    tick.has_message = True
    decision.calls.move(tick, Standby())
    return Waiting(tick, None)
