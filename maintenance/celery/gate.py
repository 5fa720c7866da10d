"""Takes one message from its arrival in a worker to a run, a place in the queue, or an end."""

import logging
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from celery import states
from celery.exceptions import Ignore
from celery.utils.time import rate

from maintenance.conf import config
from maintenance.exceptions import LeaseLost, LeaseLostError, StoreUnavailableError
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules import jobs, twins
from maintenance.rules.arrivals import Arrival, Started, Verdict, Waiting
from maintenance.rules.calls import Call, Kind, Origin, Wake
from maintenance.rules.endings import Ending
from maintenance.rules.limits import storable
from maintenance.rules.records import Reason, Result
from maintenance.runtime.run import Runner, ending_of, new_token
from maintenance.store import holds
from maintenance.store.holds import Finished

from . import pool, results
from .guard import Guard
from .incoming import IncomingMessage
from .messages import custom_headers

T = TypeVar("T")
logger = logging.getLogger("maintenance")

#: How long a wake waits for the DEFERRED state to be stored, should this process die first.
_QUIET_SECONDS = 5.0
#: A stopping worker goes on consuming for up to 2 s, and would take back the call it has parked.
_STOPPING_SECONDS = 3.0
_LONGEST_BOUNCE_SECONDS = 60
_MOST_RETRIES = 2**31 - 1


def is_spare(task: Any, guard: Guard, incoming: IncomingMessage) -> bool:
    """Whether the message only repeats another. If that cannot be read now, the gate finds out."""
    if not incoming.may_be_copy:
        return False
    with suppress(StoreUnavailableError):
        if (delivery := holds.preview(incoming.call_id, incoming.delivery)) is None:
            return True
        incoming.delivery = delivery
    # Replaced ticks and merged calls are too many to keep a row of, but their state tells.
    if incoming.delivery.woken_at is None and (incoming.is_tick or guard.spec.options.merge):
        with suppress(Exception):  # without the backend, it is just one more tick
            return results.is_revoked(task.backend, incoming.request["id"])
    return False


class Gate(Runner):
    """The run of a call that came by message, and so can be parked."""

    def __init__(self, task: Any, guard: Guard, incoming: IncomingMessage) -> None:
        super().__init__(guard.spec, message=incoming.stored, stopping=pool.is_stopping)
        self._task, self._request, self._incoming = task, task.request, incoming
        self._guard = guard
        self._keeps_result = results.is_kept(task, incoming.request)
        self._stores_deferred = self._keeps_result and results.takes_deferred_state(task.backend)

    def run(self, args: Any, kwargs: Any, body: Callable[[], Any]) -> Any:
        verdict = self._arrive(args, kwargs)
        if isinstance(verdict, Started):
            with self, self.interruptible():
                self._report_start()
                return body()
        if isinstance(verdict, Waiting):
            self._leave_parked(verdict)
        self._incoming.dropped = verdict.why
        raise Ignore

    def _arrive(self, args: Any, kwargs: Any) -> Verdict:
        arrival = self._arrival()
        try:
            self._describe(arrival, args, kwargs)
            return self._despite_outage(lambda: self.acquire(arrival))
        except Ignore:
            raise
        except Exception as error:
            # A call that fails here must not leave its task looking healthy.
            ending = ending_of(error)
            if self._despite_outage(lambda: holds.fail(arrival, ending, self.spec)):
                raise
            raise Ignore from None

    def _arrival(self) -> Arrival:
        """What is known of the call whatever its message holds. `_describe` adds the rest."""
        incoming, request, spec = self._incoming, self._request, self.spec
        call = Call(
            id=incoming.call_id,
            task=spec.name,
            kind=Kind.TICK if incoming.is_tick else Kind.CALL,
            options=spec.options,
            lease_set=(),
            job=jobs.of_leases(spec.name, ()),
            token=new_token(incoming.delivery.key),
            origin=Origin(storable(request.id), spec.app or "", incoming.queue, incoming.schedule),
        )
        # A canvas member or a retry never merges, because something awaits its own result.
        awaited = request.chain or request.chord or request.callbacks or request.group
        return Arrival(
            call=call,
            process=pool.process_of(request),
            delivery=incoming.delivery,
            merge=spec.options.merge and not (awaited or request.retries) and not call.is_retry,
            quiet_seconds=self._quiet_seconds,
        )

    def _describe(self, arrival: Arrival, args: Any, kwargs: Any) -> None:
        call, incoming, retries = arrival.call, self._incoming, self._request.retries or 0
        if not (isinstance(retries, int) and 0 <= retries <= _MOST_RETRIES):
            raise ValueError(
                f"The message's `retries` must be a whole number from 0 to {_MOST_RETRIES:,}."
            )
        call.origin = call.origin._replace(priority=incoming.priority)
        guard, sent = self._guard, custom_headers(incoming.message.headers)
        # The job first, so that an error in the lease names is put down to it.
        job = guard.keyed_job(args, kwargs)
        if job is None and incoming.from_beat:
            job = guard.scheduled_job(args, kwargs, sent)
        call.job = job or call.job
        call.lease_set, call.shared = guard.leases(args, kwargs)
        call.expires_at = incoming.expires_at
        if job is None:
            call.job = jobs.of_leases(call.task, call.lease_set)
            arrival.possible_job = guard.possible_job(args, kwargs, sent)
        if per_second := rate(self._task.rate_limit or ""):
            call.wake = Wake(rate_gap_seconds=1 / per_second)
        if incoming.from_beat or arrival.merge:
            headers = twins.identifying(sent, config().ignore_headers)
            arguments = twins.bound_arguments(guard.lease.signature, args, kwargs)
            app = self._task.app.main
            twin = twins.twin_key(call.task, app, headers, call.origin.queue, arguments)
            call.origin = call.origin._replace(twin=twin)

    @property
    def _quiet_seconds(self) -> float:
        if pool.is_stopping():
            return _STOPPING_SECONDS
        return _QUIET_SECONDS if self._stores_deferred else 0

    def _despite_outage(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except StoreUnavailableError as error:
                self._bounce(error)

    def _bounce(self, cause: Exception | None) -> None:
        """Hand the call back to the broker. Returns if that is away too: only we have the call."""
        outcome = DeferralOutcome(self.spec.name, Reason.STORE_UNAVAILABLE.value)
        self._mark_deferred(outcome)
        announce(outcome, cause)
        backoff = min(2 ** min(self._incoming.bounces, 9), _LONGEST_BOUNCE_SECONDS)
        try:
            self._incoming.bounce(backoff * random.uniform(0.5, 1))  # noqa: S311 (jitter)
        except Exception:
            time.sleep(1)
        else:
            raise Ignore

    def classify(self, error: BaseException | None) -> Ending:
        results.note_stored_failure(self._task, self.hold, error)
        return super().classify(error)._replace(quiet_seconds=self._quiet_seconds)

    def conclude(self, ending: Ending, finished: Finished | None, lost: LeaseLost | None) -> None:
        if finished and finished.deferred:
            self._leave_parked(finished.deferred)
        if lost and finished and finished.lives_on:
            raise Ignore  # it was delivered again, and that run will give the result
        if Result.REVOKED in (ending.result, finished and finished.result):
            if not (finished and finished.lives_on):
                self._incoming.dropped = "cancelled by an operator"
            raise Ignore
        if lost:
            raise LeaseLostError(*lost.args) from None
        while ending.result in (Result.YIELDED, Result.DEFERRED):  # but it could not be parked
            self._bounce(None)

    def _leave_parked(self, waiting: Waiting) -> NoReturn:
        if waiting.call.wake.quiet_until:
            if waiting.streak:
                self._mark_deferred(DeferralOutcome.of(self.spec.name, waiting.streak))
            if not pool.is_stopping():
                with suppress(StoreUnavailableError):
                    holds.allow_wake(waiting.call)
        raise Ignore

    def _mark_deferred(self, outcome: DeferralOutcome) -> None:
        if self._stores_deferred:
            try:
                results.mark_deferred(self._task.backend, self._request, outcome)
            except Exception as error:
                name = type(error).__name__
                logger.warning("Could not store DEFERRED for %r (%s).", outcome.task_name, name)

    def _report_start(self) -> None:
        if self._task._reports_start and self._keeps_result:
            request = self._request
            meta = {"pid": os.getpid(), "hostname": request.hostname}
            self._task.backend.store_result(request.id, meta, states.STARTED, request=request)
