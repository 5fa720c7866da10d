"""Renews this process's holds, and tells their bodies when one is lost.

One thread renews and another watches for expiry, because a renewal can hang for longer than the
hold has left. Once a renewal is late, a third runs the secondary heartbeat. All of them end soon
after the last hold does.
"""

import logging
import os
import time
from collections.abc import Callable
from math import inf

from maintenance.exceptions import StoreUnavailableError
from maintenance.store import database, secondary_heartbeat
from maintenance.store.secondary_heartbeat import SecondaryHeartbeat

from .interrupts import Interrupt
from .native import original, start_thread

logger = logging.getLogger("maintenance")

TAKEN = "The lease was taken over or released by force."
_UNRENEWED = "The lease expired while the database could not be reached."
_TICK = 0.1
_IDLE_TICKS = 20
#: Renewals are at most this far apart, so that a holder soon learns of a forced release.
_LONGEST_RENEWAL_GAP = 5.0
#: After a freeze, a hold that looks expired gets this long to try a late renewal.
_THAW_SECONDS = 1.0


class Renewal:
    """One hold, as its own process sees it. The local clock can only give it up early."""

    def __init__(
        self, token: str, lease_ttl: float, label: str, renew: Callable[[], bool], asked_at: float
    ) -> None:
        """`renew` extends the hold in the database, and says whether it was still ours."""
        self.token, self.lease_ttl, self.label, self._renew = token, lease_ttl, label, renew
        self.interrupt = Interrupt()
        self.lost: str | None = None
        self.ending = False
        self._gap = min(lease_ttl / 3, _LONGEST_RENEWAL_GAP)
        self._renewed_at, self._renew_at = asked_at, asked_at + self._gap
        #: When a renewal was last seen to be late, and when the secondary heartbeat last beat.
        self.late_at = self.secondary_at = -inf

    @property
    def safe_until(self) -> float:
        return max(self._renewed_at, self.secondary_at) + self.lease_ttl

    def is_late(self, now: float) -> bool:
        return now > self._renewed_at + 1.5 * self._gap

    def renew_if_due(self) -> None:
        asked_at = time.monotonic()
        if asked_at >= self._renew_at:
            try:
                if self._renew():
                    self.renewed(asked_at)
                else:
                    self.lose(TAKEN)
            except StoreUnavailableError:
                self._renew_at = time.monotonic() + min(self._gap / 2, 1)

    def renewed(self, asked_at: float) -> None:
        self._renewed_at, self._renew_at = asked_at, asked_at + self._gap

    def lose(self, cause: str) -> None:
        if self.lost is None:
            self.lost = cause
            if not self.ending:
                logger.error("%s lost its lease. %s", self.label, cause)
            self.interrupt.fire(cause)


class _Heartbeat:
    def __init__(self) -> None:
        self.renewals: dict[str, Renewal] = {}
        self._lock = original("_thread", "allocate_lock")()
        self._running: set[str] = set()
        self._secondaries: dict[float, SecondaryHeartbeat] = {}
        self._last_watch = self._thawed_until = 0.0

    def keep(self, renewal: Renewal) -> None:
        with self._lock:
            self.renewals[renewal.token] = renewal
        self._start("renewer", self._renew)
        self._start("watchdog", self._watch)

    def _start(self, name: str, step: Callable[[list[Renewal]], None]) -> None:
        with self._lock:
            if name not in self._running:
                self._running.add(name)
                start_thread(lambda: self._loop(name, step), f"maintenance-{name}")

    def _loop(self, name: str, step: Callable[[list[Renewal]], None]) -> None:
        sleep, idle = original("time", "sleep"), 0
        while True:
            with self._lock:
                renewals = [renewal for renewal in self.renewals.values() if not renewal.lost]
                idle = 0 if renewals else idle + 1
                if idle > _IDLE_TICKS:
                    self._running.remove(name)
                    return
            try:
                step(renewals)
            except Exception:
                logger.exception("The lease %s failed.", name)
            sleep(_TICK)

    def _renew(self, renewals: list[Renewal]) -> None:
        database.heartbeat.keep_open = True
        if not renewals:
            database.heartbeat.close()
        for renewal in renewals:
            renewal.renew_if_due()

    def _watch(self, renewals: list[Renewal]) -> None:
        now = time.monotonic()
        if now - self._last_watch > 5 * _TICK:
            self._thawed_until = now + _THAW_SECONDS
        self._last_watch = now
        for renewal in renewals:
            if renewal.safe_until - now <= _TICK and now >= self._thawed_until:
                renewal.lose(_UNRENEWED)
            elif renewal.is_late(now) and secondary_heartbeat.is_supported():
                renewal.late_at = now
                self._start("secondary-heartbeat", self._beat_secondaries)

    def _beat_secondaries(self, renewals: list[Renewal]) -> None:
        for ttl in {renewal.lease_ttl for renewal in renewals}.union(self._secondaries):
            asked_at = time.monotonic()
            # Go on for one more TTL after renewals recover: on MySQL a write that was blocked
            # stores an expiry counted from when it was sent, which may overwrite a newer one.
            late = [r for r in renewals if r.lease_ttl == ttl and asked_at < r.late_at + ttl]
            secondary = self._secondaries.pop(ttl, None) or SecondaryHeartbeat(ttl)
            alive = secondary.beat({renewal.token for renewal in late})
            if late:
                self._secondaries[ttl] = secondary
            for renewal in late:
                # A beat that lands after the expiry does not count: a waiter may have taken over.
                in_time = alive and time.monotonic() < renewal.safe_until
                renewal.secondary_at = asked_at if in_time else -inf


def keep(renewal: Renewal) -> None:
    # A test's uncommitted hold is invisible to another thread's connection.
    if database.in_test_transaction():
        return
    # Taking the lease may have waited for locks, for so long that the hold looks expired already.
    if renewal.is_late(time.monotonic()):
        renewal.renew_if_due()
    _current().keep(renewal)


def let_go(renewal: Renewal) -> None:
    heartbeat = _current()
    with heartbeat._lock:
        heartbeat.renewals.pop(renewal.token, None)


_heartbeats: dict[int, _Heartbeat] = {}


def _current() -> _Heartbeat:
    """A forked process starts afresh: it has neither its parent's threads nor its holds."""
    pid = os.getpid()
    return _heartbeats.get(pid) or _heartbeats.setdefault(pid, _Heartbeat())
