"""The waits, pauses and leases of the job that a diagnosis is about, and of no other job."""

from typing import NamedTuple

from maintenance.conf import config
from maintenance.rules.calls import Call
from maintenance.rules.jobs import Job
from maintenance.rules.records import Pause, Reason
from maintenance.rules.states import Finding, WaitingWork, waits_of

from .current import LeaseStatus, Status, TaskStatus
from .rates import awaited_rate


class Situation(NamedTuple):
    task: TaskStatus
    finding: Finding
    job: Job
    waits: list[WaitingWork]  # oldest first
    reason: str  # why they wait, if that is known
    pauses: list[Pause]
    leases: list[LeaseStatus]
    lease_set: tuple[str, ...]

    @property
    def holders(self) -> list[tuple[str, Call]]:
        return [(lease.name, holder) for lease in self.leases for holder in lease.holders]

    @property
    def waiters(self) -> list[Call]:
        """The job's calls at the front of these queues, or else its task's for the same leases."""
        calls = [c for lease in self.leases for c in lease.waiters if c.task == self.task.name]
        own = [call for call in calls if call.job.id == self.job.id]
        return own or [call for call in calls if call.lease_set == self.lease_set]

    @property
    def throttled(self) -> Call | None:
        """The first of those calls to wait for a rate in `RATES`."""
        return next(filter(awaited_rate, self.waiters), None)

    @property
    def awaits_rate_limit(self) -> bool:
        """Whether it is Celery's `rate_limit` that holds it back. `RATES` gives the same reason."""
        if self.reason != Reason.RATE_LIMITED or self.throttled:
            return False
        return (
            not any(map(config().rate_of, self.lease_set))
            or any(wait.reason == Reason.RATE_LIMITED for wait in self.waits)
            or any(call.wake.rate_gap_seconds for call in self.waiters)
        )

    def holders_in_the_way(self, lease: LeaseStatus, now: float) -> list[Call]:
        asker = next(iter(self.waiters), self.task.facts.spec)
        holders = lease.holders_against(shared=lease.name in asker.shared)
        # Nobody removes an expired shared hold while a live one keeps the waiter out anyway.
        return sorted(
            holders, key=lambda call: lease.name in call.shared and call.hold_expired(now)
        )

    @property
    def deferred_itself(self) -> bool:
        return bool(self.reason) and self.reason not in {*Reason}


def situation_of(status: Status, task: TaskStatus) -> Situation:
    facts, worst = task.facts, task.findings[0]
    waits = sorted(waits_of(facts), key=lambda wait: wait.since)
    if worst.job:
        waits = [wait for wait in waits if not wait.job or wait.job.id == worst.job.id]
    lease_set = worst.lease_set or (waits[0].lease_set if waits else ())
    # A streak has the reason of its task's latest deferral, which may have been another job's.
    own_calls = sum(wait.calls + wait.expired_ticks for wait in waits)
    waiters = (call for lease in status.leases for call in lease.waiters)
    presumed = {call.id for call in waiters if call.task == task.name and call.presumed}
    if facts.streak and own_calls >= facts.streak.waiting + len(presumed):
        reason = facts.streak.reason
    else:
        reason = next((wait.reason for wait in waits if wait.reason), "")
    return Situation(
        task,
        worst,
        task.job_of(worst),
        waits,
        reason,
        status.pauses_of(task, lease_set),
        [lease for lease in status.leases if lease.name in lease_set],
        lease_set,
    )
