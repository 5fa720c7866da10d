"""A run's life, for every kind of caller: acquire, run the body, classify the ending, release."""

import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType

from maintenance.celery.endings import result_of
from maintenance.exceptions import Cancelled, Defer, LeaseLost, StepAside, StoreUnavailableError
from maintenance.rules.arrivals import Arrival, Started, Verdict
from maintenance.rules.calls import Kind
from maintenance.rules.endings import Ending
from maintenance.rules.records import REPORTED, WINDOW_CLOSED, Block, Reason, Result
from maintenance.rules.spec import Spec
from maintenance.store import database, holds
from maintenance.store.holds import Finished
from maintenance.store.transactions import StoredMessage

from . import heartbeat
from .heartbeat import Renewal
from .hold import Hold, active, chain

logger = logging.getLogger("maintenance")

_LONGEST_RELEASE_SECONDS = 600


def new_token(prefix: str = "") -> str:
    return (prefix + secrets.token_hex(16))[:32]


def ending_of(error: BaseException | None) -> Ending:
    if error is None:
        return Ending(Result.SUCCEEDED)
    if isinstance(error, Defer):
        note = WINDOW_CLOSED if error.reason == Reason.OUTSIDE_WINDOW else ""
        return Ending(Result.DEFERRED, note, Block(error.reason), error.retry_after)
    if isinstance(error, StepAside):
        note = WINDOW_CLOSED if error.window_closed else ""
        return Ending(Result.YIELDED, note, Block(Reason.YIELDED, error.successor))
    if isinstance(error, Cancelled) and not isinstance(error, Exception):
        return Ending(Result.REVOKED)
    if result := result_of(error):
        cause = getattr(error, "exc", None)  # what a retry is for
        return Ending(result, type(cause).__name__ if isinstance(cause, BaseException) else "")
    # What is no `Exception` is `LeaseLost`, or the process being stopped.
    return Ending(
        Result.FAILED if isinstance(error, Exception) else Result.LOST, type(error).__name__
    )


class Runner:
    """After `acquire` has answered `Started`, run the body in `with run, run.interruptible():`.

    A lost lease interrupts once, but at any instruction, even the first of an `__exit__`. With
    two blocks, the outer one is always left in good order. A subclass says what an ending means
    to its caller.
    """

    hold: Hold

    def __init__(
        self,
        spec: Spec,
        *,
        message: Callable[[], StoredMessage] | None = None,
        stopping: Callable[[], bool] = lambda: False,
        outer: Hold | None = None,
        part_of: Hold | None = None,
    ) -> None:
        self.spec, self._message = spec, message
        self._new_hold = partial(Hold, outer=outer, stopping=stopping, part_of=part_of)
        self._renewal: Renewal | None = None

    def acquire(self, arrival: Arrival) -> Verdict:
        asked_at = time.monotonic()

        def begin_renewing(verdict: Verdict) -> None:
            if isinstance(verdict, Started):
                call = verdict.call
                label, renew = f"{call.task!r} on {call.leases!r}", partial(holds.renew, call)
                self._renewal = Renewal(call.token, call.options.lease_ttl, label, renew, asked_at)
                self.hold = self._new_hold(call, call.hold.fence, self._renewal)
                heartbeat.keep(self._renewal)

        try:
            return holds.arrive(arrival, self.spec, self._message, committed=begin_renewing)
        except BaseException:
            self._stop_renewing()
            raise

    def __enter__(self) -> Hold:
        self._around = active.get()
        active.set(self.hold)
        return self.hold

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        if self._renewal:
            self._renewal.interrupt.arm()
        try:
            self.hold._raise_if_lost()
            yield
        finally:
            if self._renewal:
                self._renewal.interrupt.disarm()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.hold._ended = True
        if self._renewal:
            self._renewal.interrupt.disarm()
        if self.hold in chain(active.get()):
            active.set(self._around)
        ending = self.classify(error)
        try:
            finished = self.release(ending)
        except Exception as trouble:  # such as a call too large to park
            if ending.result != Result.FAILED:
                self.release(ending_of(trouble))
            raise
        finally:
            self._stop_renewing()
        lost = error if isinstance(error, LeaseLost) and ending.result == Result.LOST else None
        # A body that ran to its end cannot be trusted if its lease had gone meanwhile.
        trusted = ending.result in (Result.SUCCEEDED, Result.YIELDED, Result.DEFERRED)
        if trusted and finished and finished.result == Result.LOST:
            lost = LeaseLost(heartbeat.TAKEN)
        self.conclude(ending, finished, lost)

    def classify(self, error: BaseException | None) -> Ending:
        ending, hold = ending_of(error), self.hold
        if hold._call.kind == Kind.INLINE:
            # In a script, an exit or Ctrl-C is the program's own doing, and no loss of its lease.
            if isinstance(error, SystemExit) and not error.code:
                ending = ending_of(None)
            elif isinstance(error, SystemExit | KeyboardInterrupt):
                return Ending(Result.FAILED, type(error).__name__)
            # These are on their way to the run around this one.
            elif isinstance(error, StepAside) or (
                isinstance(error, Defer) and hold._in_guarded_run
            ):
                return Ending(Result.IGNORED)
        if ending.result == Result.IGNORED and hold._stored_failure:
            return Ending(Result.FAILED, hold._failure or REPORTED + hold._stored_failure)
        if ending.result in (Result.SUCCEEDED, Result.IGNORED) and hold._failure:
            return Ending(Result.FAILED, hold._failure)
        return ending._replace(reported=hold._failure)

    def conclude(self, ending: Ending, finished: Finished | None, lost: LeaseLost | None) -> None:
        """Raise whatever the caller should see in place of the body's own outcome."""

    def release(self, ending: Ending) -> Finished | None:
        """Record the end, trying for as long as the hold lasts. None if an outage outlasts it."""
        hold, renewal, name = self.hold, self._renewal, self.spec.name
        assert renewal
        renewal.ending = True
        cursor, ending = hold._cursor_change(), ending._replace(resumable=hold._cursor is not None)
        give_up_at = time.monotonic() + _LONGEST_RELEASE_SECONDS
        for attempt in itertools.count():
            # A process that is being stopped has no time to wait.
            last_try = renewal.lost or ending.result == Result.LOST or time.monotonic() > give_up_at
            try:
                return holds.finish(hold._call, ending, self.spec, cursor, self._message)
            except StoreUnavailableError as error:
                if last_try or database.in_test_transaction():
                    logger.warning("The end of %r could not be recorded: %s", name, error)
                    break
                if not attempt:
                    logger.warning("Cannot record the end of %r yet: %s", name, error)
            time.sleep(0.25)
        return None

    def _stop_renewing(self) -> None:
        if self._renewal:
            heartbeat.let_go(self._renewal)
