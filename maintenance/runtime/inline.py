"""Holds for code that cannot be parked: `hold()` blocks, direct calls and eager calls."""

import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from math import inf

from maintenance.celery import apps as celery_apps
from maintenance.conf import config
from maintenance.exceptions import (
    CancelledError,
    Deferred,
    LeaseLost,
    LeaseLostError,
    StoreUnavailableError,
)
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules import jobs
from maintenance.rules.arrivals import Arrival, Process, Started, Waiting
from maintenance.rules.calls import Call, Kind, Nesting
from maintenance.rules.endings import Ending
from maintenance.rules.jobs import Job
from maintenance.rules.leases import Leases, leases_of
from maintenance.rules.limits import NAME_LENGTH, checked_name, seconds, storable
from maintenance.rules.options import watched
from maintenance.rules.records import Reason, Result
from maintenance.rules.spec import Spec
from maintenance.store import database, holds
from maintenance.store.holds import Finished

from . import nesting
from .hold import Hold, active, chain
from .run import Runner, new_token
from .watched import WatchedRun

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
    stall_after: Duration | None = None,
    window: object = None,
    stay_in_window: bool | None = None,
) -> AbstractContextManager[Hold]:
    """Hold a lease, or several, around a block. Raises `Deferred` after `wait` without a turn.

    The other arguments are the task options of those names, with the same defaults. With no
    lease, `[]`, the block is only watched.
    """
    given: dict[str, object] = {"max_wait": max_wait, "max_hold": max_hold, "lease_ttl": lease_ttl}
    given |= {"stall_after": stall_after, "stale_after": stale_after}
    given |= {"window": window, "stay_in_window": stay_in_window}
    if name is None:
        # Not the lease's name: every name stays on record, and lease names may be used just once.
        caller = sys._getframe(1)
        name = f"{caller.f_globals.get('__name__')}.{caller.f_code.co_qualname}"[-NAME_LENGTH:]
    own = {key: value for key, value in given.items() if value is not None}
    options = config().defaults.given({"lease": lease, **own})
    if options.lease == ():
        leases, options = Leases(), watched(options, own)
    else:
        leases = leases_of(lease)
    if stay_in_window and not options.window:
        raise ValueError("stay_in_window needs a window.")
    zone = celery_apps.time_zone() if options.window else "UTC"
    spec = Spec.of(
        checked_name(name, "name"), options, zone, fixed=None if leases.names else leases
    )
    return guarded(spec, leases, seconds(wait, "wait", zero=True), block=True)


@contextmanager
def guarded(
    spec: Spec,
    leases: Leases,
    wait: float = 0,
    *,
    job: Job | None = None,
    possible_job: str = "",
    block: bool = False,
    stand_in: bool = False,
) -> Iterator[Hold]:
    """A `block` is part of any run around it. A `stand_in` is a test's eager send."""
    if spec.watched:
        arrival = Arrival(call=inline_call(spec, leases), process=this_process())
        arrival.call.job, arrival.possible_job = job or arrival.call.job, possible_job
        watch = WatchedRun(spec, arrival, block=block)
        watch.begin()
        with watch as held:
            yield held
        return
    run = _InlineRun(spec, leases, possible_job, block=block)
    run.call.job = job or run.call.job
    in_atomic = database.open_transaction() and not (stand_in and database.in_test_transaction())
    if run.call.leases and in_atomic:
        raise RuntimeError(
            f"{spec.name!r} cannot take a lease inside atomic(): the lease would be freed "
            "before the work commits. Take the lease first, or use transaction.on_commit()."
        )
    with database.main.kept_open():
        run.begin(wait)
        with run as held, run.interruptible():
            yield held


def inline_call(spec: Spec, leases: Leases, within: Nesting = Nesting()) -> Call:  # noqa: B008
    return Call(
        f"{new_token()}:0",
        spec.name,
        Kind.INLINE,
        spec.options,
        leases.names,
        new_token(),
        jobs.of_leases(spec.name, leases.names),
        leases.shared,
        nesting=within,
    )


def this_process() -> Process:
    return Process(storable(socket.gethostname()), os.getpid())


class _InlineRun(Runner):
    def __init__(self, spec: Spec, leases: Leases, possible_job: str, *, block: bool) -> None:
        self._possible_job, self._ask_again_in = possible_job, _ASK_AGAIN_SECONDS
        around = nesting.living(active.get())
        # A watched run holds nothing, and must not hide the holds of the program around it.
        holding = any(link.leases for link in chain(around))
        self._outer = around if holding else nesting.inherited() or around
        super().__init__(spec, outer=self._outer, part_of=around if block else None)
        outer_leases = {name for link in chain(self._outer) for name in link.leases}
        self.call = inline_call(
            spec, leases, Nesting(tuple(sorted(outer_leases)), nesting.pauses())
        )
        outer_calls = (link._call for link in chain(self._outer))
        held_shared = {name for call in outer_calls for name in call.leases if name in call.shared}
        if upgraded := held_shared.intersection(leases.names).difference(leases.shared):
            raise RuntimeError(
                f"{spec.name!r} cannot take {min(upgraded)!r} inside a hold that shares it: it "
                "would wait for itself. Take the plain lease first, or leave the shared hold."
            )

    def begin(self, wait: float) -> None:
        """Raises `Deferred` after `wait` without a turn."""
        call = self.call
        if call.leases:
            self._wait_for_turn(wait)
        else:
            owners = (x for x in chain(self._outer) if not set(x.leases).isdisjoint(call.lease_set))
            self.hold = self._new_hold(call, max(owner.fence for owner in owners))
        self._started = time.monotonic()

    def _arrival(self, *, may_wait: bool) -> Arrival:
        return Arrival(
            call=self.call,
            process=this_process(),
            possible_job=self._possible_job,
            may_wait=may_wait,
            patience=_PATIENCE_SECONDS,
        )

    def _wait_for_turn(self, wait: float) -> None:
        arrival = self._arrival(may_wait=wait > 0)
        give_up_at = time.monotonic() + wait
        try:
            while refusal := self._ask(arrival):
                if time.monotonic() >= give_up_at:
                    raise Deferred(refusal)
                self._await_grant(min(give_up_at, time.monotonic() + self._ask_again_in))
        except BaseException:
            if arrival.may_wait:
                with suppress(StoreUnavailableError):
                    holds.give_up(self.call)
            raise

    def _ask(self, arrival: Arrival) -> DeferralOutcome | None:
        name = self.spec.name
        try:
            verdict = self.acquire(arrival)
        except StoreUnavailableError as error:
            outcome = DeferralOutcome(name, Reason.STORE_UNAVAILABLE.value)
            announce(outcome, error)
            return outcome
        if isinstance(verdict, Started):
            return None
        if isinstance(verdict, Waiting) and verdict.streak:
            # Its rate may allow a start sooner, and no worker need be there to notice.
            due_in = (verdict.call.due_at or inf) - verdict.now
            self._ask_again_in = min(_ASK_AGAIN_SECONDS, due_in)
            return DeferralOutcome.of(name, verdict.streak)
        return DeferralOutcome(name, Reason.LEASE_HELD.value)  # it was forgotten just now

    def _await_grant(self, until: float) -> None:
        try:
            while time.monotonic() < until and not holds.is_granted(self.call):
                time.sleep(_POLL_SECONDS)
        except StoreUnavailableError:
            time.sleep(max(0, until - time.monotonic()))

    def release(self, ending: Ending) -> Finished | None:
        if self.call.leases:
            return super().release(ending)
        if not database.open_transaction():  # inside atomic() the work may never commit
            with suppress(StoreUnavailableError):
                seconds = time.monotonic() - self._started
                return holds.record(self._arrival(may_wait=False), ending, self.spec, seconds)
        return None

    def conclude(self, ending: Ending, finished: Finished | None, lost: LeaseLost | None) -> None:
        if lost:
            if self._outer:
                self._outer._raise_if_lost()
            raise LeaseLostError(*lost.args).with_traceback(lost.__traceback__) from None
        # A cancelled run around this one is not ours to end: its exception goes on outwards.
        revoked = ending.result == Result.REVOKED and self.hold._cancelled
        if revoked or (finished and finished.result == Result.REVOKED != ending.result):
            raise CancelledError(f"An operator has cancelled {self.spec.name!r}.") from None
        if ending.result == Result.DEFERRED:
            streak = finished.deferred.streak if finished and finished.deferred else None
            unrecorded = DeferralOutcome(self.spec.name, ending.block.reason)
            raise Deferred(DeferralOutcome.of(self.spec.name, streak) if streak else unrecorded)
