"""Keeps a broker that never answers from holding up an operator."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from kombu import Connection, Producer

from maintenance.background import BackgroundCall
from maintenance.celery import publisher
from maintenance.store import database, transactions

BROKER_SECONDS = 3.0
UNANSWERED = (
    "That has taken effect, but Celery's broker or result backend has not answered yet. "
    "Sweepers will wake or revoke the calls concerned once it does."
)


@dataclass
class Sending:
    late: bool = False


def ends_in_time(work: Callable[[], object], seconds: float) -> bool:
    """Raises what `work` does. Work that is late goes on in the background."""
    if database.in_test_transaction():  # another thread could not see the test's rows
        work()
        return True
    outcome, context = Future[object](), copy_context()

    def run() -> None:
        try:
            outcome.set_result(context.run(work))
        except Exception as error:
            outcome.set_exception(error)

    BackgroundCall(run).wait(seconds)
    if not outcome.done():
        return False
    outcome.result()
    return True


class SilentBrokerError(Exception):
    pass


class TimeLimitedProducer(Producer):
    """Talks to the broker in another thread, and raises `SilentBrokerError` once time is up.

    The rest of a send stays in the caller's thread, whose state routers and signal handlers read.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, auto_declare=False)
        self._broker, self._in_use = connection, threading.Lock()
        self._give_up_at = time.monotonic() + BROKER_SECONDS

    def connect(self) -> None:
        self._in_time(partial(self._broker.ensure_connection, max_retries=0))

    def publish(self, *args: Any, **kwargs: Any) -> None:
        self._in_time(partial(super().publish, *args, **kwargs))

    def close(self) -> None:
        with suppress(Exception):  # each transport has its own errors
            self._in_time(self._broker.release)

    def _in_time(self, work: Callable[[], object]) -> None:
        def in_turn() -> None:
            with self._in_use:
                work()

        if not ends_in_time(in_turn, self._give_up_at - time.monotonic()):
            raise SilentBrokerError


@contextmanager
def commit_then_send() -> Iterator[Sending]:
    """Commit the block's decisions first. What they have for Celery then gets a limited time."""
    sending = Sending()
    with transactions.effects_held_back() as held_back:
        yield sending

    def carry_out() -> None:
        for effects in held_back:
            publisher.carry_out(effects)

    sending.late = bool(held_back) and not ends_in_time(carry_out, BROKER_SECONDS)
