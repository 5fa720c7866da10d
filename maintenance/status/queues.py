"""Who waits for a lease, why, and who is ahead of whom."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.records import Reason
from maintenance.rules.stages import Stage

from .current import LeaseStatus, Status


class Waiter(NamedTuple):
    position: int  # from 1
    call: Call
    reason: str
    blocked_by: str


class Place(NamedTuple):
    lease: LeaseStatus
    waiter: Waiter
    ahead: list[str]  # task names, each once


def queue_of(status: Status, lease: LeaseStatus) -> list[Waiter]:
    def why(call: Call) -> tuple[str, str]:
        if call.stage == Stage.LAPSED:
            return Reason.NO_WORKER, ""
        if call.stage == Stage.GRANTED:
            return "granted", ""
        block = status.blocks.get(call.id)
        return (block.reason, block.blocked_by) if block else ("next", "")

    return [Waiter(place, call, *why(call)) for place, call in enumerate(lease.waiters, 1)]


def places_of(status: Status, task: str, leases: Iterable[LeaseStatus]) -> Iterator[Place]:
    """The place of the task's first call in the queue of each of these leases that it waits for."""
    for lease in leases:
        tasks = [call.task for call in lease.waiters]
        if task in tasks:
            index = tasks.index(task)
            yield Place(lease, queue_of(status, lease)[index], list(dict.fromkeys(tasks[:index])))
