"""For a project's own tests of guarded tasks. Nothing here needs a broker or a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from .celery.publisher import follow_up
from .celery.task import LeasedTask
from .conf import config
from .exceptions import StepAside
from .outcomes import DeferralOutcome
from .rules.arrivals import Arrival, Started
from .rules.limits import checked_leases
from .rules.records import Call, Kind, digest
from .rules.spec import Spec
from .runtime.guard import Guard
from .runtime.hold import Hold
from .runtime.inline import guarded
from .runtime.run import Body
from .signals import task_deferred
from .store import holds
from .store.transactions import Transaction, decide

__all__ = ["busy", "captured_deferrals", "run_yielding"]


@contextmanager
def busy(*leases: str, by: str = "another task") -> Iterator[None]:
    """For the length of the block, every slot of these leases is held by a task called `by`."""
    guard = Guard(Spec(by, 3600), replace(config().defaults, lease_ttl=86400))
    calls: list[Call] = []

    def free(tx: Transaction) -> None:
        for call in tx.decision.adopt(tx.reader.calls([call.id for call in calls])):
            tx.decision.remove(call)

    try:
        for lease in checked_leases(leases):
            for slot in range(config().slots_of(lease)):
                call = guard.call(
                    f"{digest(by, lease, slot)}:0", (lease,), "test", kind=Kind.INLINE
                )
                arrival = Arrival(call=call, may_wait=False)
                if not isinstance(follow_up(holds.arrive(arrival)), Started):
                    raise AssertionError(f"{lease!r} is in use or paused already.")
                calls.append(call)
        yield
    finally:
        follow_up(decide(free))


@contextmanager
def captured_deferrals() -> Iterator[list[DeferralOutcome]]:
    """A list that gains the outcome of each deferral in this process."""
    outcomes: list[DeferralOutcome] = []

    def capture(outcome: DeferralOutcome, **_: object) -> None:
        outcomes.append(outcome)

    task_deferred.connect(capture)
    try:
        yield outcomes
    finally:
        task_deferred.disconnect(capture)


class Resumed(NamedTuple):
    result: Any
    cursors: list[Any]  # one for each time the task stepped aside


def run_yielding(task: Any, /, *args: Any, **kwargs: Any) -> Resumed:
    """Run a task to its end, stepping aside at every checkpoint that allows it."""
    if not isinstance(task, LeasedTask):
        raise TypeError(f"{task!r} is not a guarded task.")
    guard, lease_names = task._guard()
    cursors: list[Any] = []
    with guarded(guard, lease_names(args, kwargs)) as outer:
        saved: list[str | None] = [None]
        while True:
            turn = _YieldingHold(outer, saved[-1])
            try:
                with Body(turn):
                    return Resumed(task._call_unguarded(deepcopy(args), deepcopy(kwargs)), cursors)
            except StepAside:
                if turn._cursor in saved:
                    raise AssertionError(
                        f"{task.name} came back to the cursor {turn.cursor!r}, so it would never "
                        "finish. Does it start from current_hold().cursor?"
                    ) from None
                saved.append(turn._cursor)
                cursors.append(turn.cursor)


class _YieldingHold(Hold):
    def __init__(self, outer: Hold, cursor: str | None) -> None:
        super().__init__(outer._call, outer=outer)
        self._cursor = cursor

    def _step_aside_if_due(self) -> None:
        raise StepAside
