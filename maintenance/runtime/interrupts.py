"""Raises `LeaseLost` in a running body from the outside, where its pool allows that."""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from maintenance.exceptions import LeaseLost

from .native import under_gevent

# SIGURG is ignored by default and unused by Celery, so a stray one is harmless. Windows lacks it.
_SIGNAL = getattr(signal, "SIGURG", None)
_on_main_thread: list["Interrupt"] = []


class Interrupt:
    """Made, armed and disarmed in the body's thread. Fired from any other."""

    def __init__(self) -> None:
        self._armed = False
        self._cause: str | None = None
        self._deliver: Callable[[], object] = lambda: None

    def arm(self) -> None:
        self._armed = True
        if under_gevent():
            gevent = sys.modules["gevent"]
            loop, greenlet = gevent.get_hub().loop, gevent.getcurrent()
            self._deliver = lambda: loop.run_callback_threadsafe(self._raise, greenlet.throw)
        elif _SIGNAL and threading.current_thread() is threading.main_thread():
            if signal.getsignal(_SIGNAL) == signal.SIG_DFL:
                signal.signal(_SIGNAL, _on_signal)
            _on_main_thread.append(self)
            ident, number = threading.get_ident(), _SIGNAL
            self._deliver = lambda: signal.pthread_kill(ident, number)

    def disarm(self) -> None:
        self._armed = False
        if self in _on_main_thread:
            _on_main_thread.remove(self)

    def fire(self, cause: str) -> None:
        self._cause = cause
        if self._armed:
            self._deliver()

    def _raise(self, throw: Callable[[LeaseLost], object]) -> None:
        if self._armed and self._cause:
            self.disarm()  # once only, so that the body can clean up
            throw(LeaseLost(self._cause))


def _throw(error: LeaseLost) -> None:
    raise error


def _on_signal(_number: int, _frame: FrameType | None) -> None:
    for interrupt in _on_main_thread:
        interrupt._raise(_throw)
