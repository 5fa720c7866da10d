"""For a project's own tests of guarded tasks. Nothing here needs a broker or a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from .celery.guard import guard_of
from .celery.task import LeasedTask
from .conf import config
from .exceptions import StepAside
from .outcomes import DeferralOutcome
from .rules.calls import Call
from .rules.decision import Decision
from .rules.leases import Leases, leases_of
from .rules.options import Options
from .rules.queue import blocks
from .rules.spec import Spec
from .rules.stages import Granted, Ready, Running
from .runtime.hold import Hold, active
from .runtime.inline import guarded, inline_call, this_process
from .signals import task_deferred
from .store.locks import Reach
from .store.sweeping import in_batches
from .store.transactions import Transaction, decide

__all__ = ["busy", "captured_deferrals", "run_yielding"]


@contextmanager
def busy(*leases: str, by: str = "another task") -> Iterator[None]:
    """For the length of the block, every slot of these leases is held by a task called `by`.

    A `shared` name gets one shared holder. No rate is asked or spent.
    """
    spec = Spec(by, Options(lease_ttl=86400))
    taken: list[str] = []

    def free(decision: Decision, calls: list[Call]) -> None:
        for call in calls:
            decision.calls.remove(call)

    try:
        names, shared = leases_of(leases)
        for lease in names:
            for _ in range(1 if lease in shared else config().slots_of(lease)):
                call = inline_call(spec, Leases((lease,), (lease,) if lease in shared else ()))
                if not decide(partial(_take, call), reach=Reach.EVERYTHING):
                    raise AssertionError(f"{lease!r} is in use or paused already.")
                taken.append(call.id)
        yield
    finally:
        in_batches(taken, free)


def _take(call: Call, tx: Transaction) -> bool:
    """An ordinary arrival would wait for the lease's rate, and count against it."""
    decision, (lease,) = tx.decision, call.leases
    calls, now, call = decision.calls, decision.now, call.copy()
    calls.load([lease])
    calls.load_shared_holder(lease, now)
    call.arrived_at = now
    call.enter(Ready(now, decision.next_number()))
    if blocks([*calls.all(), call], decision.slots, decision.pauses, now)[call.id]:
        return False
    call.enter(Granted(*call.place, now))
    held_until = now + call.options.lease_ttl
    calls.move(call, Running(decision.next_number(), *this_process(), now, held_until))
    return True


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
    guard = guard_of(task)
    cursors: list[Any] = []
    with guarded(
        guard.spec, guard.leases(args, kwargs), job=guard.keyed_job(args, kwargs)
    ) as outer:
        saved: list[str | None] = [None]
        while True:
            turn = _YieldingHold(outer, saved[-1])
            around = active.set(turn)
            try:
                return Resumed(task._call_unguarded(deepcopy(args), deepcopy(kwargs)), cursors)
            except StepAside:
                if turn._cursor in saved:
                    raise AssertionError(
                        f"{task.name} came back to the cursor {turn.cursor!r}, so it would never "
                        "finish. Does it start from current_hold().cursor?"
                    ) from None
                saved.append(turn._cursor)
                cursors.append(turn.cursor)
            finally:
                active.reset(around)


class _YieldingHold(Hold):
    def __init__(self, outer: Hold, cursor: str | None) -> None:
        super().__init__(outer._call, outer.fence, outer=outer)
        self._cursor = cursor
        self.fail = outer.fail  # type: ignore[method-assign]

    def _step_aside_if_due(self) -> None:
        raise StepAside
