"""Renews this process's holds, and tells their bodies when one is lost.

Two threads, because a renewal can hang on the network for longer than the hold has left. Both end
soon after the last hold does.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

from maintenance.exceptions import StoreUnavailableError
from maintenance.store import database, secondary_heartbeat

from .interrupts import Interrupt
from .native import original, start_thread

logger = logging.getLogger("maintenance")

TAKEN = "The lease was taken over or released by force."
_UNRENEWED = "The lease expired while the database could not be reached."
_TICK = 0.1
_IDLE_TICKS = 20
#: Also how soon a holder learns of a forced release.
_LONGEST_RENEWAL_GAP = 5.0
#: After a freeze, a hold that looks expired gets this long to try a late renewal.
_THAW_SECONDS = 1.0


class Renewal:
    """One hold, as its own process sees it. The local clock can only give it up early."""

    def __init__(
        self, token: str, lease_ttl: float, label: str, renew: Callable[[], bool], asked_at: float
    ) -> None:
        """`renew` extends the hold in the database, and says whether it was still ours."""
        self.token, self.lease_ttl, self.label, self.renew = token, lease_ttl, label, renew
        self.interrupt = Interrupt()
        self.lost: str | None = None
        self.ending = False
        self.pulse = secondary_heartbeat.path_of(database.django_connection(), token)
        self.gap = min(lease_ttl / 3, _LONGEST_RENEWAL_GAP)
        self.renewed(asked_at)

    def renewed(self, asked_at: float) -> None:
        self.safe_until = asked_at + self.lease_ttl
        self.renew_at = asked_at + self.gap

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
        self._last_watch = self._thawed_until = 0.0

    def keep(self, renewal: Renewal) -> None:
        with self._lock:
            self.renewals[renewal.token] = renewal
            for name, step in (("renewer", self._renew), ("watchdog", self._watch)):
                if name not in self._running:
                    self._running.add(name)
                    start_thread(self._loop(name, step), f"maintenance-{name}")

    def _loop(self, name: str, step: Callable[[list[Renewal]], None]) -> Callable[[], None]:
        sleep = original("time", "sleep")

        def run() -> None:
            idle = 0
            while True:
                sleep(_TICK)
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

        return run

    def _renew(self, renewals: list[Renewal]) -> None:
        database.heartbeat.keep_open = True
        if not renewals:
            database.heartbeat.close()
        for renewal in renewals:
            asked_at = time.monotonic()
            if asked_at >= renewal.renew_at:
                try:
                    if renewal.renew():
                        renewal.renewed(asked_at)
                    else:
                        renewal.lose(TAKEN)
                except StoreUnavailableError:
                    renewal.renew_at = time.monotonic() + min(renewal.gap / 2, 1)

    def _watch(self, renewals: list[Renewal]) -> None:
        now = time.monotonic()
        if now - self._last_watch > 5 * _TICK:
            self._thawed_until = now + _THAW_SECONDS
        self._last_watch = now
        for renewal in renewals:
            left = renewal.safe_until - now
            if left <= _TICK and now >= self._thawed_until:
                renewal.lose(_UNRENEWED)
            elif renewal.pulse and 0 < left < renewal.lease_ttl - 1.5 * renewal.gap:
                with suppress(OSError), self._lock:
                    if renewal.token in self.renewals:
                        renewal.pulse.touch()
                        renewal.safe_until = now + renewal.lease_ttl


def keep(renewal: Renewal) -> None:
    # A test's uncommitted hold is invisible to another thread's connection.
    if not database.in_test_transaction():
        _current().keep(renewal)


def let_go(renewal: Renewal) -> None:
    heartbeat = _current()
    with heartbeat._lock:
        heartbeat.renewals.pop(renewal.token, None)
    if renewal.pulse:
        with suppress(OSError):
            renewal.pulse.unlink()


_heartbeats: dict[int, _Heartbeat] = {}


def _current() -> _Heartbeat:
    """A forked process starts afresh: it has neither its parent's threads nor its holds."""
    pid = os.getpid()
    return _heartbeats.get(pid) or _heartbeats.setdefault(pid, _Heartbeat())
