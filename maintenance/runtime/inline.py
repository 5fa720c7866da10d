"""Holds for code that cannot be parked: `hold()` blocks, direct calls and eager calls."""

import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from celery import current_app
from celery.schedules import crontab

from maintenance.celery.publisher import follow_up
from maintenance.conf import config
from maintenance.exceptions import (
    Defer,
    Deferred,
    LeaseLost,
    LeaseLostError,
    StepAside,
    StoreUnavailableError,
)
from maintenance.options import cleaned, stored_window
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules.arrivals import Arrival, Started
from maintenance.rules.endings import Ending
from maintenance.rules.limits import NAME_LENGTH, checked_leases, checked_name
from maintenance.rules.records import Call, Kind, Reason, Result
from maintenance.rules.spec import Spec
from maintenance.store import database, holds
from maintenance.store.transactions import Decided
from maintenance.values import seconds

from .guard import Guard
from .hold import Hold, active, chain
from .nesting import inherited, living
from .run import Body, Renewal, begin, ending_of, loss_unseen, release

_POLL_SECONDS = 0.1
_ASK_AGAIN_SECONDS = 1.0
#: A waiter that has been silent this long is taken for dead, and loses its place.
_PATIENCE_SECONDS = 5.0

Duration = float | timedelta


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
) -> AbstractContextManager[Hold]:
    """Hold a lease, or several, around a block. Raises `Deferred` after `wait` without a turn."""
    leases = checked_leases(lease)
    if name is None:
        # Not the lease's name: every name stays on record, and lease names may be used just once.
        caller = sys._getframe(1)
        name = f"{caller.f_globals.get('__name__')}.{caller.f_code.co_qualname}"[-NAME_LENGTH:]
    name = checked_name(name, "name")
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
    return guarded(Guard(spec, options), leases, seconds(wait, "wait", zero=True), block=True)


@contextmanager
def guarded(
    guard: Guard,
    leases: tuple[str, ...],
    wait: float = 0,
    *,
    block: bool = False,
    stand_in: bool = False,
) -> Iterator[Hold]:
    """A `block` is part of any run around it. A `stand_in` is a test's eager send."""
    around = living(active.get())
    outer = around or inherited()
    held = chain(outer)
    call = guard.call(
        f"{secrets.token_hex(16)}:0",
        leases,
        socket.gethostname(),
        kind=Kind.INLINE,
        outer_leases=tuple(sorted({name for link in held for name in link.leases})),
    )
    if (
        call.leases
        and database.open_transaction()
        and not (stand_in and database.in_test_transaction())
    ):
        raise RuntimeError(
            f"{guard.spec.name!r} cannot take a lease inside atomic(): the lease would be freed "
            "before the work commits. Take the lease first, or use transaction.on_commit()."
        )
    with database.main.kept_open():
        renewal = _acquire(guard, call, wait) if call.leases else None
        if renewal is None:
            call.turn = max(link.fence for link in held if not set(link.leases).isdisjoint(leases))
        inner = Hold(
            renewal.call if renewal else call, renewal, outer, progress=around if block else None
        )
        body, started = Body(inner), time.monotonic()
        try:
            with body:
                yield inner
        except BaseException as error:
            body.leave()
            _end(guard, inner, error, started)
            raise
        _end(guard, inner, None, started)


def _acquire(guard: Guard, call: Call, wait: float) -> Renewal:
    arrival = Arrival(call=call, may_wait=wait > 0, patience=_PATIENCE_SECONDS)
    give_up_at = time.monotonic() + wait
    try:
        while not isinstance(answer := _ask(guard, arrival), Renewal):
            if time.monotonic() >= give_up_at:
                raise Deferred(answer)
            _await_grant(call, min(give_up_at, time.monotonic() + _ASK_AGAIN_SECONDS))
    except BaseException:
        if arrival.may_wait:
            with suppress(StoreUnavailableError):
                follow_up(holds.give_up(call))
        raise
    return answer


def _ask(guard: Guard, arrival: Arrival) -> Renewal | DeferralOutcome:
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
    if streak := decided.decision.streaks.get(name):
        return DeferralOutcome.of(name, streak)
    return DeferralOutcome(name, Reason.LEASE_HELD.value)  # it was forgotten just now


def _await_grant(call: Call, until: float) -> None:
    try:
        while time.monotonic() < until and not holds.is_granted(call):
            time.sleep(_POLL_SECONDS)
    except StoreUnavailableError:
        time.sleep(max(0, until - time.monotonic()))


def _end(guard: Guard, held: Hold, error: BaseException | None, started: float) -> None:
    """Put the run on record, and raise whatever the caller should see in place of its outcome."""
    ending, lost = _ending(held, error), error if type(error) is LeaseLost else None
    decided: Decided[Any] | None = None
    if isinstance(held._renewal, Renewal):
        decided = release(held, held._renewal, ending, guard.spec)
        lost = loss_unseen(ending, follow_up(decided) if decided else None) or lost
    elif (
        not database.open_transaction()
    ):  # inside atomic() the work has not committed, and may never
        with suppress(StoreUnavailableError):
            decided = holds.record(held._call, ending, guard.spec, time.monotonic() - started)
            follow_up(decided)
    if lost:
        if held._outer:
            held._outer._raise_if_lost()
        raise LeaseLostError(*lost.args).with_traceback(lost.__traceback__) from None
    if ending.result == Result.DEFERRED:
        outcome = DeferralOutcome.among(decided.decision.deferrals, held._call) if decided else None
        raise Deferred(outcome or DeferralOutcome(guard.spec.name, ending.block.reason)) from error


def _ending(held: Hold, error: BaseException | None) -> Ending:
    # In a script, an exit or Ctrl-C is the program's own doing, and no loss of its lease.
    if isinstance(error, SystemExit) and not error.code:
        return ending_of(None)
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Ending(Result.FAILED, type(error).__name__)
    # These are on their way to the run around this one.
    if isinstance(error, StepAside) or (isinstance(error, Defer) and held._progress):
        return Ending(Result.IGNORED)
    return ending_of(error)
