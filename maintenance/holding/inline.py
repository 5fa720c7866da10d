"""Holds for code that cannot be parked: `hold()` blocks, direct calls and eager calls."""

import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

from celery import current_app
from celery.schedules import crontab

from maintenance.conf import config
from maintenance.courier.delivery import follow_up
from maintenance.exceptions import Defer, Deferred, StoreUnavailableError
from maintenance.options import cleaned, stored_window
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules.arrivals import Arrival, Started
from maintenance.rules.endings import Ending
from maintenance.rules.limits import NAME_LENGTH, checked_leases, checked_name
from maintenance.rules.records import Call, Kind, Reason, Result
from maintenance.rules.spec import Spec
from maintenance.store import holds, lines
from maintenance.values import seconds

from .guard import Guard
from .hold import Hold, active, chain
from .keeper import Tenure
from .running import Body, begin, ending_of, loss_unseen, release

#: Names the holds that a program runs under, so that its own calls can re-enter them.
HOLD_VARIABLE = "MAINTENANCE_HOLD"
_POLL_SECONDS = 0.1
_ASK_AGAIN_SECONDS = 1.0
#: A waiter that has been silent this long is taken for dead, and loses its place.
_PATIENCE_SECONDS = 5.0

Duration = float | timedelta


@contextmanager
def hold(
    lease: str | Sequence[str],
    *,
    name: str | None = None,
    wait: Duration = 0,
    max_wait: Duration | None = None,
    max_hold: Duration | None = None,
    lease_ttl: Duration | None = None,
    stale_after: Duration | None = None,
    window: crontab | None = None,
) -> Iterator[Hold]:
    """Hold a lease, or several, around a block. Raises `Deferred` after `wait` without a turn."""
    leases = checked_leases(lease)
    name = checked_name("+".join(leases)[:NAME_LENGTH] if name is None else name, "name")
    given = {"max_wait": max_wait, "max_hold": max_hold, "lease_ttl": lease_ttl}
    options = replace(
        config().defaults,
        **{key: cleaned(key, value) for key, value in given.items() if value is not None},
    )
    zone = str(current_app.conf.timezone or "UTC") if window else ""
    spec = Spec(
        name=name,
        max_wait=options.max_wait,
        leases=leases,
        stale_after=cleaned("stale_after", stale_after),
        start_window=stored_window(cleaned("window", window), zone),
    )
    with guarded(Guard(spec, options), leases, seconds(wait, "wait", zero=True)) as held:
        yield held


@contextmanager
def guarded(guard: Guard, leases: tuple[str, ...], wait: float = 0) -> Iterator[Hold]:
    outer = active.get() or _inherited()
    held = chain(outer)
    call = guard.call(
        f"{secrets.token_hex(16)}:0",
        leases,
        socket.gethostname(),
        kind=Kind.INLINE,
        outer_leases=tuple(sorted({name for link in held for name in link.leases})),
    )
    if not call.leases:
        call.turn = max(link.fence for link in held if not set(link.leases).isdisjoint(leases))
        yield from _within(guard, call, outer)
        return
    if lines.open_transaction():
        raise RuntimeError(
            f"{guard.spec.name!r} cannot take a lease inside atomic(): the lease would be freed "
            "before the work commits. Take the lease first, or use transaction.on_commit()."
        )
    with lines.main.kept_open():
        tenure = _acquire(guard, call, wait)
        inner = Hold(tenure.call, tenure, outer)
        body = Body(inner)
        try:
            with body:
                yield inner
        except BaseException as error:
            body.leave()
            _release(guard, inner, tenure, error)
            raise
        _release(guard, inner, tenure, None)


def environment(held: Hold) -> dict[str, str]:
    """What a subprocess needs to run within this hold."""
    owners = [link._call for link in chain(held) if link._call.leases]
    return {HOLD_VARIABLE: ",".join(f"{call.id}/{call.token}" for call in owners)}


def _inherited() -> Hold | None:
    """The live holds of the program that started this one. Ended ones count for nothing."""
    outer = None
    for reference in filter(None, os.environ.get(HOLD_VARIABLE, "").split(",")):
        call_id, _, token = reference.partition("/")
        with suppress(StoreUnavailableError):
            if call := holds.live_hold(call_id, token):
                outer = Hold(replace(call, kind=Kind.INLINE), outer=outer)
    return outer


def _within(guard: Guard, call: Call, outer: Hold | None) -> Iterator[Hold]:
    """Every lease is held already, so there is nothing to ask for, only a run to put on record."""
    inner, started = Hold(call, outer=outer), time.monotonic()

    def record(error: BaseException | None) -> None:
        outcome = None
        # Inside atomic() the work has not committed, and may never.
        if not lines.open_transaction():
            with suppress(StoreUnavailableError):
                elapsed = time.monotonic() - started
                decided = holds.record(call, _ending(error), guard.spec, elapsed)
                follow_up(decided)
                outcome = DeferralOutcome.among(decided.board.deferrals, call)
        if isinstance(error, Defer):
            raise Deferred(outcome or DeferralOutcome(call.task, error.reason))

    body = Body(inner)
    try:
        with body:
            yield inner
    except BaseException as error:
        body.leave()
        record(error)
        raise
    record(None)


def _acquire(guard: Guard, call: Call, wait: float) -> Tenure:
    arrival = Arrival(call=call, may_wait=wait > 0, patience=_PATIENCE_SECONDS)
    give_up_at = time.monotonic() + wait
    try:
        while not isinstance(answer := _ask(guard, arrival), Tenure):
            if time.monotonic() >= give_up_at:
                raise Deferred(answer)
            _await_grant(call, min(give_up_at, time.monotonic() + _ASK_AGAIN_SECONDS))
    except BaseException:
        if arrival.may_wait:
            with suppress(StoreUnavailableError):
                follow_up(holds.give_up(call))
        raise
    return answer


def _ask(guard: Guard, arrival: Arrival) -> Tenure | DeferralOutcome:
    asked_at, name = time.monotonic(), guard.spec.name
    try:
        decided = holds.arrive(arrival, spec=guard.spec)
    except StoreUnavailableError as error:
        outcome = DeferralOutcome(name, Reason.STORE_UNAVAILABLE.value)
        announce(outcome, error)
        return outcome
    if isinstance(decided.value, Started):
        return begin(decided, decided.value.call, asked_at)
    follow_up(decided)
    streak = decided.board.streaks.get(name)
    return (
        DeferralOutcome.of(name, streak)
        if streak
        else DeferralOutcome(name, Reason.LEASE_HELD.value)
    )


def _await_grant(call: Call, until: float) -> None:
    try:
        while time.monotonic() < until and not holds.is_granted(call):
            time.sleep(_POLL_SECONDS)
    except StoreUnavailableError:
        time.sleep(max(0, until - time.monotonic()))


def _release(guard: Guard, held: Hold, tenure: Tenure, error: BaseException | None) -> None:
    ending = _ending(error)
    decided = release(held, tenure, ending, guard.spec)
    if lost := loss_unseen(ending, follow_up(decided) if decided else None):
        raise lost
    if isinstance(error, Defer):
        outcome = decided and DeferralOutcome.among(decided.board.deferrals, tenure.call)
        raise Deferred(outcome or DeferralOutcome(guard.spec.name, error.reason))


def _ending(error: BaseException | None) -> Ending:
    """In a script, an exit or Ctrl-C is the program's own doing, and no loss of its lease."""
    if isinstance(error, SystemExit) and not error.code:
        return ending_of(None)
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Ending(Result.FAILED, type(error).__name__)
    return ending_of(error)
