"""Takes one message from its arrival in a worker to a run, a place in the queue, or an end."""

import logging
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from celery import states
from celery.exceptions import Ignore
from celery.utils.time import rate

from maintenance.exceptions import LeaseLost, LeaseLostError, StoreUnavailableError
from maintenance.options import LeaseNames
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules.arrivals import Arrival, Skipped, Started, Verdict
from maintenance.rules.limits import storable
from maintenance.rules.records import Call, Kind, Reason, Result
from maintenance.runtime.guard import Guard
from maintenance.runtime.hold import Hold
from maintenance.runtime.run import Body, Renewal, begin, ending_of, loss_unseen, release
from maintenance.store import holds
from maintenance.store.transactions import Decided

from . import pool, results
from .incoming import IncomingMessage
from .publisher import follow_up

if TYPE_CHECKING:
    from .task import LeasedTask

logger = logging.getLogger("maintenance")

#: How long a wake waits for the DEFERRED state to be written, should this process die first.
_QUIET_SECONDS = 5.0
#: A stopping worker goes on consuming for up to 2 s, and would take back the call it has parked.
_STOPPING_SECONDS = 3.0
_LONGEST_BOUNCE_SECONDS = 60


class Gate:
    def __init__(
        self, task: "LeasedTask", guard: Guard, lease_names: LeaseNames, args: Any, kwargs: Any
    ) -> None:
        self._task, self._guard = task, guard
        self._lease_names = partial(lease_names, args, kwargs)
        self._message = IncomingMessage(task, args, kwargs)

    def run(self, body: Callable[[], Any]) -> Any:
        call = None
        if self._was_superseded():
            raise Ignore
        try:
            call = self._call(self._lease_names())
            decided, asked_at = self._arrive(call)
        except Ignore:
            raise
        except Exception as error:
            self._record_failure(call or self._call(()), error)
            raise
        verdict = decided.value
        if isinstance(verdict, Started):
            return self._run(body, begin(decided, verdict.call, asked_at))
        if not isinstance(verdict, Skipped):
            self._leave_parked(decided, call)
        follow_up(decided)
        if verdict.why:
            envelope = self._message
            results.mark_dropped(
                self._task.backend,
                envelope.request,
                verdict.why,
                ignore_result=envelope.ignore_result,
            )
        else:
            # Spare wakes are routine. Anything else may be a sender that reuses its task ids.
            level = logging.DEBUG if self._message.woken_at else logging.WARNING
            message = "%r [%s] is not run: a call with this id is running or has ended."
            logger.log(level, message, call.task, call.task_id)
        raise Ignore

    @property
    def _quiet_seconds(self) -> float:
        if pool.is_stopping():
            return _STOPPING_SECONDS
        return _QUIET_SECONDS if self._message.keeps_result else 0

    def _was_superseded(self) -> bool:
        """Replaced ticks and merged calls are too many to keep a row of, but their state tells."""
        envelope = self._message
        again = envelope.redelivered or envelope.bounces
        if again and envelope.keeps_result and (envelope.is_tick or self._merges):
            with suppress(Exception):  # without the backend, it is just one more tick
                return results.is_revoked(self._task.backend, envelope.request)
        return False

    def _call(self, leases: tuple[str, ...]) -> Call:
        envelope, per_second = self._message, rate(self._task.rate_limit or "")
        return self._guard.call(
            envelope.call_id,
            leases,
            envelope.request.hostname or "",
            kind=Kind.TICK if envelope.is_tick else Kind.CALL,
            task_id=storable(envelope.request.id),
            app=self._guard.spec.app,
            queue=envelope.queue,
            schedule=envelope.schedule,
            twin=envelope.twin() if envelope.from_beat or self._merges else "",
            expires_at=envelope.expires_at,
            worker=pool.register(),
            unobserved=not (envelope.keeps_result or envelope.in_canvas),
            lineage=envelope.lineage,
            # A wake waits for a rate limit's token like any message; a resent one spends another.
            grant_seconds=2 / per_second if per_second else 0,
        )

    @property
    def _merges(self) -> bool:
        # What follows a call in a canvas, or an earlier attempt's caller, needs that very call.
        envelope = self._message
        return self._guard.options.merge and not (envelope.in_canvas or envelope.request.retries)

    def _arrive(self, call: Call) -> tuple[Decided[Verdict], float]:
        envelope = self._message
        arrival = Arrival(
            call=call,
            woken_at=envelope.woken_at,
            # Not every broker flags a redelivery, so with acks_late any wake may be one.
            redelivered=envelope.woken_at is None
            or envelope.redelivered
            or bool(self._task.acks_late),
            merge=self._merges,
            min_interval=self._guard.options.min_interval,
            quiet_seconds=self._quiet_seconds,
        )
        while True:
            asked_at = time.monotonic()
            try:
                return holds.arrive(arrival, parcel=envelope.parcel), asked_at
            except StoreUnavailableError as error:
                self._bounce(error)

    def _bounce(self, cause: Exception | None) -> None:
        """Hand the call back to the broker. Returns if that is away too: only we have the call."""
        envelope = self._message
        outcome = DeferralOutcome(self._guard.spec.name, Reason.STORE_UNAVAILABLE.value)
        self._mark_deferred(outcome)
        announce(outcome, cause)
        backoff = min(2 ** min(envelope.bounces, 9), _LONGEST_BOUNCE_SECONDS)
        try:
            envelope.bounce(backoff * random.uniform(0.5, 1))  # noqa: S311 (jitter)
        except Exception:
            time.sleep(1)
        else:
            raise Ignore

    def _run(self, body: Callable[[], Any], renewal: Renewal) -> Any:
        time_slice = self._guard.options.time_slice
        hold = Hold(renewal.call, renewal, time_slice=time_slice, stopping=pool.is_stopping)
        under_hold = Body(hold)
        try:
            with under_hold:
                self._report_start()
                value = body()
        except BaseException as error:
            under_hold.leave()
            self._end(hold, renewal, error)
            raise
        self._end(hold, renewal, None)
        return value

    def _end(self, hold: Hold, renewal: Renewal, error: BaseException | None) -> None:
        """Release, and raise whatever Celery should see in place of the body's own outcome."""
        spec = self._guard.spec
        ending = ending_of(error)._replace(quiet_seconds=self._quiet_seconds)
        try:
            decided = release(hold, renewal, ending, spec, self._message.parcel)
        except Exception as trouble:  # such as a call too large to park
            if ending.result != Result.FAILED:
                self._end(hold, renewal, trouble)
            raise
        parked = ending.result in (Result.YIELDED, Result.DEFERRED)
        if decided and parked and decided.value.result == ending.result:
            self._leave_parked(decided, renewal.call)
        finished = follow_up(decided) if decided else None
        lost = error if isinstance(error, LeaseLost) else loss_unseen(ending, finished)
        if lost and finished and finished.lives_on:
            raise Ignore  # it was delivered again, and that run will give the result
        if lost:
            raise LeaseLostError(*lost.args) from None
        while parked:  # but not on record
            self._bounce(None)

    def _leave_parked(self, decided: Decided[Any], call: Call) -> NoReturn:
        follow_up(decided)
        parked = decided.decision.calls.get(call.id)
        if parked and parked.quiet_until:
            if outcome := DeferralOutcome.among(decided.decision.deferrals, call):
                self._mark_deferred(outcome)
            if not pool.is_stopping():
                with suppress(StoreUnavailableError):
                    follow_up(holds.allow_wake(call))
        raise Ignore

    def _mark_deferred(self, outcome: DeferralOutcome) -> None:
        if self._message.keeps_result:
            try:
                results.mark_deferred(self._task.backend, self._message.request, outcome)
            except Exception as error:
                name = type(error).__name__
                logger.warning("Could not store DEFERRED for %r (%s).", outcome.task_name, name)

    def _report_start(self) -> None:
        if self._task._reports_start and self._message.keeps_result:
            request = self._message.request
            meta = {"pid": os.getpid(), "hostname": request.hostname}
            self._task.backend.store_result(request.id, meta, states.STARTED, request=request)

    def _record_failure(self, call: Call, error: Exception) -> None:
        """A call that fails at the gate must not leave its task looking healthy."""
        # Celery is about to store a failure, so a call that was woken must not be woken again.
        woken = call.id if self._message.woken_at else None
        call.id = f"{call.token}:0"  # another message of this call may be parked or running
        with suppress(StoreUnavailableError):
            follow_up(holds.record(call, ending_of(error), self._guard.spec, unpark=woken))
