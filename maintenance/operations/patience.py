"""Keeps a broker that never answers from holding up an operator."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass

from maintenance.background import BackgroundCall
from maintenance.celery import publisher
from maintenance.store import database, transactions

BROKER_SECONDS = 3.0
UNANSWERED = (
    "That has taken effect, but Celery's broker or result backend has not answered yet. "
    "Sweepers will wake or revoke the calls concerned once it does."
)


@dataclass
class Handover:
    late: bool = False


def ends_in_time(work: Callable[[], object]) -> bool:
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

    BackgroundCall(run).wait(BROKER_SECONDS)
    if not outcome.done():
        return False
    outcome.result()
    return True


@contextmanager
def broker_last() -> Iterator[Handover]:
    """Commit the block's decisions first. What they have for Celery then gets a limited time."""
    handover = Handover()
    with transactions.effects_held_back() as held_back:
        yield handover

    def carry_out() -> None:
        for effects in held_back:
            publisher.carry_out(effects)

    handover.late = bool(held_back) and not ends_in_time(carry_out)
