"""Delivers the outbox, each target in order and in a thread of its own.

Those threads only send. Claims and outcomes are written by whoever calls this module, so a send
that hangs holds no database connection.
"""

import atexit
import logging
import os
from collections import deque
from contextlib import suppress

from maintenance import background
from maintenance.conf import config
from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.alerting import retry_delay
from maintenance.store import alerts
from maintenance.store.alerts import Notice
from maintenance.wording import duration, plural

from .targets import Target, targets_of
from .texts import MOST_SENT_SINGLY, digest

logger = logging.getLogger("maintenance")

#: A delivery that takes longer has failed. Its claim lasts longer, to leave time to store that.
PATIENCE_SECONDS = 90
_CLAIM_SECONDS = PATIENCE_SECONDS + 30
_EXIT_SECONDS = 5


class _Delivery:
    def __init__(self, target: Target, notices: list[Notice]) -> None:
        self._target, self._notices = target, notices
        self._sent = 0
        self._failure = "no answer"
        self._settled = False
        self.sending = background.BackgroundCall(self._send)

    def settle(self) -> None:
        self._settled, count = True, self._sent
        sent, unsent = self._notices[:count], self._notices[count:]
        delay = retry_delay(unsent[0].attempts) if unsent else 0
        alerts.settle(sent, unsent, delay)
        if unsent:
            count_unsent = plural(sum(notice.text.alerts for notice in unsent), "alert")
            logger.warning(
                "Could not deliver %s to %s (%s); will try again in %s.",
                *(count_unsent, self._target.label, self._failure, duration(delay)),
            )

    def _send(self) -> None:
        texts = [notice.text for notice in self._notices]
        try:
            if len(texts) > MOST_SENT_SINGLY:
                self._target.send(digest(texts))
                self._sent = len(texts)
            while self._sent < len(texts) and not self._settled:
                self._target.send(texts[self._sent])
                self._sent += 1
        except Exception as error:
            self._failure = type(error).__name__  # its message may quote the URL


_under_way: deque[_Delivery] = deque()


def dispatch() -> None:
    """Start sending the notices that are due."""
    targets = targets_of(config().notify)
    due = alerts.due_targets() if targets else ()
    for target in targets:
        if target.key in due and (notices := alerts.claim(target.key, _CLAIM_SECONDS)):
            _under_way.append(_Delivery(target, notices))


def collect() -> None:
    """Record the deliveries of this process that have ended. With none, it makes no query."""
    for delivery in _take_all():
        over = delivery.sending.done or delivery.sending.age >= PATIENCE_SECONDS
        with suppress(StoreUnavailableError):
            if over:
                delivery.settle()
                continue
        _under_way.append(delivery)


def finish(seconds: float = PATIENCE_SECONDS) -> None:
    """For a process that is about to end: wait for its receivers and deliveries."""
    background.wait_for_all(seconds)
    for delivery in _take_all():
        delivery.settle()


def _take_all() -> list[_Delivery]:
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(_under_way.popleft())
    return taken


@atexit.register
def _finish_at_exit() -> None:
    with suppress(StoreUnavailableError):
        finish(_EXIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_under_way.clear)
