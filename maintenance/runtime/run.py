"""The two ends of a run that every kind of caller shares: keeping the hold, and giving it back."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from celery.exceptions import Ignore, Reject, Retry

from maintenance.celery.publisher import follow_up
from maintenance.exceptions import Defer, LeaseLost, StepAside, StoreUnavailableError
from maintenance.rules.endings import Ending
from maintenance.rules.records import Block, Call, Reason, Result
from maintenance.rules.spec import Spec
from maintenance.store import database, holds
from maintenance.store.transactions import Decided, StoredMessage

from . import heartbeat
from .hold import Hold, active, chain

logger = logging.getLogger("maintenance")

_LONGEST_RELEASE_SECONDS = 600


class Renewal(heartbeat.Renewal):
    def __init__(self, call: Call, asked_at: float) -> None:
        self.call = call
        label = f"{call.task!r} on {call.leases!r}"
        super().__init__(call.token, call.lease_ttl, label, lambda: holds.renew(call), asked_at)


def begin(decided: Decided[Any], call: Call, asked_at: float) -> Renewal:
    """Start renewing, before anything that could be slow."""
    renewal = Renewal(call, asked_at)
    heartbeat.keep(renewal)
    try:
        follow_up(decided)
    except BaseException:
        heartbeat.let_go(renewal)
        raise
    return renewal


class Body:
    """The stretch of code that runs under a hold. Only in here can a lost lease interrupt it.

    The interrupt comes once, but at any instruction, even the first of `__exit__`. So whoever
    catches an exception from the block calls `leave` again.
    """

    def __init__(self, hold: Hold) -> None:
        self._hold, self._before = hold, active.get()

    def __enter__(self) -> None:
        active.set(self._hold)
        if self._hold._renewal:
            self._hold._renewal.interrupt.arm()
        self._hold._raise_if_lost()

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        self._hold._ended = True
        if self._hold._renewal:
            self._hold._renewal.interrupt.disarm()
        if self._hold in chain(active.get()):
            active.set(self._before)


def ending_of(error: BaseException | None) -> Ending:
    name = type(error).__name__
    match error:
        case None:
            return Ending(Result.SUCCEEDED)
        case Defer():
            block = Block(error.reason)
            return Ending(Result.DEFERRED, block=block, retry_after=error.retry_after)
        case StepAside():
            return Ending(Result.YIELDED, block=Block(Reason.YIELDED, error.successor))
        case Retry():
            return Ending(Result.RETRIED)
        case Reject() if vars(error)["requeue"]:
            return Ending(Result.REQUEUED)
        case Ignore():
            # Task.replace() ends this way: its own part is done, and the rest is another call's.
            replaced = error.args == ("Replaced by new task",)
            return Ending(Result.SUCCEEDED if replaced else Result.IGNORED)
        case Exception():
            return Ending(Result.FAILED, name)
        case _:  # LeaseLost, or the process is being stopped
            return Ending(Result.LOST, name)


def release(
    hold: Hold,
    renewal: Renewal,
    ending: Ending,
    spec: Spec,
    parcel: Callable[[], StoredMessage] | None = None,
) -> Decided[holds.Finished] | None:
    """Record the run's end, trying for as long as the hold lasts. None if an outage outlasts it."""
    renewal.ending = True
    cursor = hold._cursor_change()
    ending = ending._replace(resumable=hold._cursor is not None)
    give_up_at = time.monotonic() + _LONGEST_RELEASE_SECONDS
    try:
        for attempt in itertools.count():
            # A process that is being stopped has no time to wait.
            last_try = renewal.lost or ending.result == Result.LOST or time.monotonic() > give_up_at
            try:
                return holds.finish(renewal.call, ending, spec, cursor, parcel)
            except StoreUnavailableError as error:
                if last_try or database.in_test_transaction():
                    logger.warning("The end of %r could not be recorded: %s", spec.name, error)
                    break
                if not attempt:
                    logger.warning("Cannot record the end of %r yet: %s", spec.name, error)
            time.sleep(0.25)
        return None
    finally:
        heartbeat.let_go(renewal)


def loss_unseen(ending: Ending, finished: holds.Finished | None) -> LeaseLost | None:
    """A body that ran to its end cannot be trusted if its lease had gone meanwhile."""
    trusted = (Result.SUCCEEDED, Result.YIELDED, Result.DEFERRED)
    if finished and finished.result == Result.LOST and ending.result in trusted:
        return LeaseLost(heartbeat.TAKEN)
    return None
