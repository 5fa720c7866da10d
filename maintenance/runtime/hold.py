"""What a body sees of its hold."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from django.db import connections
from kombu.utils import json

from maintenance.exceptions import Cancelled, Defer, LeaseLost, StepAside, StoreUnavailableError
from maintenance.rules.calls import Call, Kind
from maintenance.rules.limits import CURSOR_BYTES, LimitError, storable
from maintenance.rules.progress import Report, checked_report
from maintenance.rules.records import REPORTED, Reason
from maintenance.store import database, holds
from maintenance.store.holds import HoldStatus

from .heartbeat import TAKEN, Renewal

active: ContextVar["Hold | None"] = ContextVar("maintenance_hold", default=None)
_KEEP: Any = object()


def current_hold() -> "Hold":
    """The hold that the calling code runs under."""
    hold = next((link for link in chain(active.get()) if not link._ended), None)
    if hold is None:
        raise RuntimeError("current_hold() works only in a guarded task or a hold() block.")
    return hold


class Hold:
    """One run's possession of its leases."""

    def __init__(
        self,
        call: Call,
        fence: int,
        renewal: Renewal | None = None,
        *,
        outer: "Hold | None" = None,
        stopping: Callable[[], bool] = lambda: False,
        part_of: "Hold | None" = None,
    ) -> None:
        #: Grows with every hold of a lease. Pass it to systems that can reject an older one.
        self.fence = fence
        self.leases = call.lease_set
        self._call, self._renewal, self._outer = call, renewal, outer
        self._slice_ends = time.monotonic() + call.options.time_slice
        self._stopping = stopping
        self._cursor: str | None = None
        # Only a message can be a continuation, and only its cursor has to outlive this process.
        self._cursor_known = self._inline = call.kind == Kind.INLINE
        self._unsaved = self._ended = self._cancelled = False
        self._failure = call.failure
        #: A FAILURE state that the body has stored. Celery overwrites it unless `Ignore` follows.
        self._stored_failure = ""
        self._pid = os.getpid()
        #: The hold whose cursor this one shares: a hold() block is part of the run around it.
        self._part_of = part_of

    @property
    def cursor(self) -> Any:
        """What this call last passed to `checkpoint`, or None."""
        if self._part_of:
            return self._part_of.cursor
        self._catch_up_in_test()
        while not self._cursor_known:
            self._raise_if_lost()
            try:
                self._cursor, self._cursor_known = holds.read_cursor(self._call), True
            except StoreUnavailableError:
                time.sleep(0.2)  # guessing would repeat work; the hold's expiry ends the wait
        return None if self._cursor is None else json.loads(self._cursor)

    def checkpoint(
        self, cursor: Any = _KEEP, *, done: float | None = None, total: float | None = None
    ) -> None:
        """Record progress. The task may be parked here, to start again later with this cursor.

        `done` and `total` count the whole call's work, in any unit, for operators to see.
        """
        self._raise_if_stopped()
        report = checked_report(done, total)
        if self._part_of:
            self._part_of.checkpoint(cursor, done=done, total=total)
            cursor, report = _KEEP, None  # its own hold only has to show that it is moving
        text = None if cursor is _KEEP else _encoded(cursor)
        if connection := database.open_transaction():
            connection.on_commit(_CursorOnCommit(self, text, report))
            return
        self._catch_up_in_test()
        self._store(text, report)
        self._raise_if_stopped()
        self._step_aside_if_due()

    def fail(self, reason: object) -> None:
        """Record this run as failed, though the body returns normally. Operators see the reason."""
        if not str(reason).strip():
            raise ValueError("hold.fail() needs a reason.")
        self._failure = storable(REPORTED + " ".join(str(reason).split()))
        if self._part_of:
            self._part_of.fail(reason)

    @property
    def _in_guarded_run(self) -> bool:
        """Whether this is a block of a run that can be deferred, which a watched one cannot."""
        around = self._part_of
        return bool(around and (around.leases or around._in_guarded_run))

    def _store(self, text: str | None, report: Report | None) -> None:
        if text is not None:
            self._cursor, self._cursor_known, self._unsaved = text, True, not self._inline
        # With another database's transaction still open, SQLite might not take a second writer.
        if self._renewal is None or database.open_transaction():
            return
        asked_at = time.monotonic()
        # During an outage the work goes on, and a later checkpoint or the run's end stores it.
        with suppress(StoreUnavailableError):
            status = holds.checkpoint(self._call, self._cursor if self._unsaved else None, report)
            if status == HoldStatus.LOST:
                self._renewal.lose(TAKEN)
            else:
                self._renewal.renewed(asked_at)
                self._unsaved, self._cancelled = False, status == HoldStatus.CANCELLED

    def _catch_up_in_test(self) -> None:
        """A test case never commits, so stand in for it once the body's own block has ended."""
        for connection in connections.all(initialized_only=True):
            if connection.run_on_commit and not database.open_transaction():
                for entry in list(connection.run_on_commit):
                    if isinstance(entry[1], _CursorOnCommit) and entry[1].hold is self:
                        connection.run_on_commit.remove(entry)
                        entry[1]()

    def _step_aside_if_due(self) -> None:
        if self._inline:
            self._defer_if_window_closed()
            return
        if self._stopping():
            raise StepAside
        with suppress(StoreUnavailableError):
            causes = holds.yield_causes(self._call, slice_used=time.monotonic() >= self._slice_ends)
            if causes.paused or causes.window_opens_in or causes.successor is not None:
                raise StepAside(causes.successor or "", window_closed=bool(causes.window_opens_in))

    def _defer_if_window_closed(self) -> None:
        """Code that cannot be parked has to leave instead, as it would for a `Defer` of its own."""
        if self._call.options.stay_in_window:
            with suppress(StoreUnavailableError):
                if opens_in := holds.yield_causes(self._call, slice_used=False).window_opens_in:
                    raise Defer(Reason.OUTSIDE_WINDOW.value, retry_after=opens_in)

    def _raise_if_stopped(self) -> None:
        self._raise_if_lost()
        if self._cancelled:
            raise Cancelled(f"An operator has cancelled {self._call.task!r}.")

    def _raise_if_lost(self) -> None:
        if self._renewal and self._renewal.lost:
            self._renewal.interrupt.disarm()
            raise LeaseLost(self._renewal.lost)
        if self._outer:
            self._outer._raise_if_lost()

    def _cursor_change(self) -> holds.CursorChange:
        # An earlier attempt may have left a cursor that this one never asked for.
        continued = self._call.is_retry or self._call.wait is not None
        exists = not self._inline and (continued or self._cursor is not None)
        return holds.CursorChange(self._cursor if self._unsaved else None, exists)


def chain(innermost: Hold | None) -> list[Hold]:
    """The hold, and those it is nested in."""
    return [innermost, *chain(innermost._outer)] if innermost else []


@dataclass(eq=False)
class _CursorOnCommit:
    hold: Hold
    text: str | None
    report: Report | None

    def __call__(self) -> None:
        self.hold._store(self.text, self.report)


def _encoded(cursor: object) -> str:
    try:
        text: str = json.dumps(cursor, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise TypeError(f"A cursor must be JSON: {error}") from None
    if size > CURSOR_BYTES:
        raise LimitError(f"The cursor has {size:,} bytes; the limit is 64 KB per cursor.")
    return text
