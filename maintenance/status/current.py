"""The one answer that the admin, the commands, the metrics and the alerts all show."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, close_old_connections

from maintenance.celery.discovery import guarded_tasks, import_problem
from maintenance.celery.guard import guard_of
from maintenance.conf import config
from maintenance.exceptions import StoreUnavailableError
from maintenance.rules import jobs
from maintenance.rules.calls import Call
from maintenance.rules.digests import digest
from maintenance.rules.jobs import Job, JobKind
from maintenance.rules.queue import blocks, rank
from maintenance.rules.records import Block, JobState, Pause, Reason, Scope
from maintenance.rules.schedules import Schedule
from maintenance.rules.spec import Spec
from maintenance.rules.stages import Stage
from maintenance.rules.states import RANK, Facts, Finding, State, findings
from maintenance.store import database, snapshot
from maintenance.values import first_line, iso, present

from .lateness import add_due_times
from .piled_ticks import add_splitting_headers
from .progress import progress_json
from .rates import RateUse, awaited_rate, rate_use

_TASK_MODULES = "(task modules)"


@dataclass(frozen=True, slots=True)
class TaskStatus:
    facts: Facts
    findings: list[Finding]  # worst first

    @property
    def name(self) -> str:
        return self.facts.spec.name

    @property
    def state(self) -> State:
        return self.findings[0].state

    @property
    def severity(self) -> int:
        return self.findings[0].severity

    @property
    def next_due_at(self) -> float | None:
        return min((s.due_at for s in self.facts.schedules if s.due_at), default=None)

    def missed_schedules(self, now: float) -> list[Schedule]:
        return [schedule for schedule in self.facts.schedules if schedule.is_missed(now)]

    @property
    def bad_states(self) -> list[State]:
        """Of all its jobs, worst first."""
        return list(dict.fromkeys(finding.state for finding in self.findings if finding.severity))

    @property
    def plain_job(self) -> Job:
        """The job that stands for the task as a whole."""
        return jobs.of_leases(self.name, self.usual_leases)

    @property
    def usual_leases(self) -> tuple[str, ...]:
        return self.facts.spec.leases if self.facts.spec.fixed else ()

    def job_of(self, finding: Finding) -> Job:
        if finding.job:
            return finding.job
        if finding.state == State.OVERDUE and finding.detail:  # a schedule with no known job
            return Job(digest(self.name, [], finding.detail), JobKind.SCHEDULED, finding.detail)
        return self.plain_job

    def job_name(self, finding: Finding) -> str:
        usual = self.usual_leases
        return jobs.shown_name(self.job_of(finding), finding.lease_set or usual, usual)

    def troubles(self) -> list[Finding]:
        """The worst finding of each job that is bad, worst first."""
        worst: dict[str, Finding] = {}
        for finding in self.findings:
            if finding.severity:
                worst.setdefault(self.job_of(finding).id, finding)
        return list(worst.values())

    def jobs(self, also: Sequence[JobState] = ()) -> dict[str, "JobStatus"]:
        """By id, worst first: the jobs that something holds for, and those of `also`."""
        found: dict[str, JobStatus] = {}

        def part(finding: Finding) -> TaskStatus:
            job = self.job_of(finding)
            if job.id not in found:
                facts = replace(self.facts, waits=[], holds=[], part_done=[], job_states=[])
                found[job.id] = JobStatus(job, self.job_name(finding), TaskStatus(facts, []))
            return found[job.id].status

        for finding in self.findings:
            part(finding).findings.append(finding)
        for state in also:
            healthy = Finding(State.OK, lease_set=state.lease_set, job=state.job)
            part(healthy).findings.append(healthy)
        self._share_facts(found)
        return found

    def _share_facts(self, found: dict[str, "JobStatus"]) -> None:
        for wait in self.facts.waits:
            if wait.job and wait.job.id in found:
                found[wait.job.id].status.facts.waits.append(wait)
        for holder in self.facts.holds:
            found[holder.job.id].status.facts.holds.append(holder)
        for call in self.facts.part_done:
            if call.job.id in found:
                found[call.job.id].status.facts.part_done.append(call)
        for state in self.facts.job_states:
            if state.job.id in found:
                found[state.job.id].status.facts.job_states.append(state)


class JobStatus(NamedTuple):
    job: Job
    name: str  # empty if the task's name says it all
    status: TaskStatus  # the task's, as if it had no other job


@dataclass(frozen=True, slots=True)
class LeaseStatus:
    name: str
    slots: int
    state: str  # one of `_LEASE_STATES`
    holders: list[Call]  # oldest first; expired and shared ones too
    waiters: list[Call]  # the front of the queue, in the order they will go
    waiting: int  # every call that waits for it
    pauses: list[Pause]
    rate: RateUse | None = None

    @property
    def plain_holders(self) -> list[Call]:
        """Those that take a slot."""
        return [call for call in self.holders if self.name not in call.shared]

    @property
    def shared_holders(self) -> list[Call]:
        return [call for call in self.holders if self.name in call.shared]

    def holders_against(self, *, shared: bool) -> list[Call]:
        """Those that keep out a call that asks for the lease in this way."""
        plain = self.plain_holders
        return plain if shared or len(plain) >= self.slots else self.shared_holders

    def first_holders(self, most: int, now: float) -> list[Call]:
        """Where not all can be shown: the expired ones, and then the oldest."""
        return sorted(self.holders, key=lambda call: not call.hold_expired(now))[:most]


@dataclass(frozen=True, slots=True)
class Status:
    now: float | None  # None if the database cannot be read; `error` then says why
    tasks: list[TaskStatus]  # worst first
    leases: list[LeaseStatus]
    pauses: list[Pause]  # those in force
    blocks: dict[str, Block | None]  # by call id: what stops each ready call
    error: str = ""
    refusal: str = ""  # why the database, though it can be read, would refuse writes
    past_pauses: Sequence[Pause] = ()  # those that a present wait has lived through

    @property
    def sound(self) -> bool:
        return not (self.error or self.refusal)

    @property
    def severity(self) -> int:
        return max((task.severity for task in self.tasks), default=0) if self.sound else 3

    def task(self, name: str) -> TaskStatus | None:
        return next((task for task in self.tasks if task.name == name), None)

    def pauses_of(self, task: TaskStatus, lease_set: tuple[str, ...] = ()) -> list[Pause]:
        spec = task.facts.spec
        leases = lease_set or spec.leases
        return [] if spec.watched else [p for p in self.pauses if p.covers(task.name, leases)]

    def holders_under(self, pause: Pause) -> list[tuple[str, Call]]:
        """By lease: the work that the pause lets finish."""
        held = ((lease.name, call) for lease in self.leases for call in lease.holders)
        return [(lease, call) for lease, call in held if pause.covers(call.task, (lease,))]

    def as_json(self) -> dict[str, Any]:
        now = self.now or 0
        return {
            **present(now=iso(self.now), error=self.error or self.refusal),
            "tasks": [_task_json(task) for task in self.tasks],
            "leases": [_lease_json(lease, self.blocks, now) for lease in self.leases],
        }


def read_status() -> Status:
    """Every task's state, from the database alone. If that cannot be read, each is `unknown`."""
    specs, errors = local_specs()
    try:
        seen = snapshot.read(specs)
        add_due_times(seen.facts, seen.now)
        add_splitting_headers(seen.facts)
    except (StoreUnavailableError, Error) as error:
        # Drop a broken connection, so that a caller that polls can connect again.
        if not (database.open_transaction() or database.in_test_transaction()):
            close_old_connections()
        cause = first_line(error)
        unknown = [Finding(State.UNKNOWN, detail=cause)]
        tasks = [TaskStatus(Facts(spec), unknown) for spec in sorted(specs, key=lambda s: s.name)]
        return Status(None, tasks, [], [], {}, cause)

    for name, facts in seen.facts.items():
        facts.error = seen.refusal or errors.get(name, facts.error)
    tasks = [TaskStatus(f, findings(f, seen.pauses, seen.now)) for f in seen.facts.values()]
    in_force = [pause for pause in seen.pauses if pause.ends_at > seen.now]
    verdicts = blocks(seen.claims, config().slots_of, in_force, seen.now)
    leases = _leases(seen, in_force, verdicts)
    tasks.sort(key=_worst_first)
    past = [pause for pause in seen.pauses if pause.ends_at <= seen.now]
    return Status(seen.now, tasks, leases, in_force, verdicts, "", seen.refusal, past)


def local_specs() -> tuple[list[Spec], dict[str, str]]:
    """The guarded tasks in this process's code, and by name what is wrong with any of them."""
    specs, errors = [], {}
    for name, task in guarded_tasks().items():
        try:
            specs.append(guard_of(task).spec)
        except ImproperlyConfigured as error:
            specs.append(Spec(name, config().defaults))
            errors[name] = str(error)
    if problem := import_problem():
        # The tasks on record still show, so that a bad deploy does not take the tools with it.
        specs.append(Spec(_TASK_MODULES, config().defaults))
        errors[_TASK_MODULES] = f"loading them raised {problem}"
    return specs, errors


def _worst_first(task: TaskStatus) -> tuple[int, int, float, str]:
    worst = task.findings[0]
    age = 0 if worst.state == State.OK else worst.seconds or 0
    return RANK[worst.state], -worst.severity, -age, task.name


def _leases(
    seen: snapshot.Snapshot, pauses: list[Pause], verdicts: dict[str, Block | None]
) -> list[LeaseStatus]:
    claims = defaultdict[str, list[Call]](list)
    for call in seen.claims:
        for lease in call.leases:
            claims[lease].append(call)
    waiting = Counter[str]()
    for wait in (wait for facts in seen.facts.values() for wait in facts.waits):
        for lease in wait.lease_set:
            waiting[lease] += wait.calls

    def queue_order(lease: str, call: Call) -> tuple[object, ...]:
        """Granted calls go first, and calls that cannot start yet go last."""
        block = verdicts.get(call.id)
        in_line = block and block.reason == Reason.RATE_LIMITED and awaited_rate(call) == lease
        held_back = call.stage == Stage.LAPSED or bool(block and block.until and not in_line)
        return call.stage != Stage.GRANTED, held_back, rank(call)

    leases = []
    for name, log in seen.leases.items():
        holders = [call for call in claims[name] if call.stage == Stage.RUNNING]
        holders.sort(key=lambda call: call.hold.fence)
        waiters = [call for call in claims[name] if call.stage != Stage.RUNNING]
        waiters.sort(key=partial(queue_order, name))
        own = [p for p in pauses if p.scope != Scope.TASK and p.covers("", (name,))]
        rate = rate_use(name, log, waiters, seen.now)
        state = lease_state(holders, waiters, own, rate, seen.now)
        count = max(waiting[name], len(waiters))
        leases.append(
            LeaseStatus(name, config().slots_of(name), state, holders, waiters, count, own, rate)
        )
    return sorted(leases, key=lambda lease: (_LEASE_STATES.index(lease.state), lease.name))


_LEASE_STATES = ("expired", "held", "granted", "paused", "throttled", "free")


def lease_state(
    holders: list[Call], waiters: list[Call], pauses: list[Pause], rate: RateUse | None, now: float
) -> str:
    expired = any(holder.hold_expired(now) for holder in holders)
    granted = any(waiter.stage == Stage.GRANTED for waiter in waiters)
    holds = (expired, holders, granted, pauses, rate and (rate.frees_at or rate.waiters), True)
    return next(state for state, true in zip(_LEASE_STATES, holds, strict=True) if true)


def _task_json(task: TaskStatus) -> dict[str, Any]:
    facts, streak = task.facts, task.facts.streak
    return present(
        task=task.name,
        state=str(task.state),
        watched=facts.spec.watched or None,
        deferred_since=streak and iso(streak.since),
        deferred_at=streak and iso(streak.latest),
        count=streak and streak.count,
        reason=streak and streak.reason,
        blocked_by=streak and streak.blocked_by,
        last_success_at=iso(facts.last_success_at),
        next_due_at=iso(task.next_due_at),
        waiting_calls=sum(wait.calls for wait in facts.waits) or None,
        expired_ticks=sum(wait.expired_ticks for wait in facts.waits) or None,
        max_wait=facts.spec.options.max_wait,
        job=task.job_name(task.findings[0]),
        bad_jobs=[_job_json(task, finding) for finding in task.troubles()] or None,
    )


def _job_json(task: TaskStatus, finding: Finding) -> dict[str, Any]:
    return present(
        job=task.job_name(finding),
        job_id=task.job_of(finding).id,
        state=str(finding.state),
        seconds=finding.seconds and round(finding.seconds, 3),
        leases=list(finding.lease_set) or None,
        failure=str(finding.detail) if finding.state == State.FAILING else None,
    )


def _lease_json(
    lease: LeaseStatus, verdicts: dict[str, Block | None], now: float
) -> dict[str, Any]:
    holders = [
        present(
            task=call.task,
            job=call.job.name,
            task_id=call.origin.task_id,
            fence=call.hold.fence,
            host=call.hold.host,
            pid=call.hold.pid,
            started_at=iso(call.hold.started_at),
            expires_at=iso(call.hold.held_until),
            expired=call.hold_expired(now),
            checkpoint_at=iso(call.hold.checkpoint_at),
            id=call.public_id,
            progress=progress_json(call),
            cancelled=bool(call.hold.cancelled) or None,
            shared=lease.name in call.shared or None,
        )
        for call in lease.holders
    ]
    waiters = [
        present(
            task=call.task,
            job=call.job.name,
            stage=str(call.stage),
            deadline=iso(call.deadline),
            progress=progress_json(call),
            shared=lease.name in call.shared or None,
            yielded=bool(call.yielded) or None,
            **_block_json(call, verdicts.get(call.id)),
        )
        for call in lease.waiters
    ]
    return present(
        lease=lease.name,
        state=lease.state,
        slots=lease.slots,
        rate=lease.rate and _rate_json(lease.rate),
        shared_holders=len(lease.shared_holders) or None,
        holders=holders,
        waiters=waiters,
        waiting_calls=lease.waiting,
        paused_until=iso(max((pause.ends_at for pause in lease.pauses), default=None)),
    )


def _block_json(call: Call, block: Block | None) -> dict[str, Any]:
    if block is None:
        return {}
    until = None if block.until == inf else block.until
    return present(reason=str(block.reason), rate_of=awaited_rate(call), not_before=iso(until))


def _rate_json(use: RateUse) -> dict[str, Any]:
    return present(**use.rate._asdict(), used=use.used, used_up_until=iso(use.frees_at))
