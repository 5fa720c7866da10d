"""Which ticks the schedules will send, and for which jobs."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from maintenance.beat import periodic_tasks
from maintenance.beat.calls import ScheduledCalls, ScheduledJob
from maintenance.rules.calls import Call, Kind, Origin
from maintenance.rules.digests import digest
from maintenance.rules.jobs import JobKind
from maintenance.rules.records import JobState
from maintenance.rules.schedules import Schedule, period_after
from maintenance.rules.spec import Spec
from maintenance.status.current import TaskStatus
from maintenance.store import recent_runs
from maintenance.wording import plural

from .load import SHORTEST_SPAN
from .scenario import Doubt, Series

#: Jobs leave their states behind when their schedules are edited or switched off.
_STATES_PER_SERIES = 5


class SeriesReader:
    """Reads at most `limit` series in all, those that are due soonest."""

    def __init__(self, now: float, seconds: float, limit: int) -> None:
        self._now, self._end, self._room = now, now + max(seconds, SHORTEST_SPAN), limit
        self._elsewhere = periodic_tasks.scheduled_elsewhere()
        #: Each with the leases that it concerns, or none if that could be any.
        self.doubts: list[tuple[tuple[str, ...], Doubt]] = []
        self.omissions: list[str] = []

    def read(self, tasks: list[TaskStatus]) -> list[Series]:
        due = sorted(self._due(tasks), key=lambda entry: entry[0])
        chosen = due[: self._room]
        calls = ScheduledCalls([schedule for _, schedule, _ in chosen])
        expected = {schedule.name: calls.job_of(schedule) for _, schedule, _ in chosen}
        seen = _by_schedule({task.name for *_, task in chosen}, _STATES_PER_SERIES * self._room)
        found: list[Series] = []
        for position, (first_at, schedule, task) in enumerate(due):
            if position >= len(chosen) or len(found) >= self._room:
                rest = plural(len(due) - position, "schedule")
                self._omit((), first_at, f"{rest} beyond the limit")
                break
            own = seen[task.name, schedule.name]
            jobs = _jobs(task.facts.spec, schedule, expected[schedule.name], own)
            if not jobs:
                cause = f"this process cannot tell which job `{schedule.name}` sends"
                self._omit(task.usual_leases, first_at, cause)
            if schedule.is_missed(self._now):
                late = Doubt(self._now, f"a tick of `{schedule.name}` has not arrived")
                self.doubts += [(job.lease_set, late) for job in jobs]
            expires_in = calls.expiry_of(schedule)
            found += [
                Series(_tick(task, schedule, job), schedule, first_at, expires_in) for job in jobs
            ]
        self._room = max(0, self._room - len(found))
        return found

    def _due(self, tasks: list[TaskStatus]) -> Iterator[tuple[float, Schedule, TaskStatus]]:
        now = self._now
        for task in tasks:
            facts, leases = task.facts, task.usual_leases
            if facts.unguarded or facts.unknown_task:
                continue
            if task.name in self._elsewhere or facts.unscheduled_since:
                self._omit(leases, now, f"a schedule of {task.name} has no PeriodicTask")
            for schedule in facts.schedules:
                if schedule.enabled and schedule.error:
                    self._omit(leases, now, schedule.error)
                elif schedule.due_at is not None and schedule.due_at < self._end:
                    yield max(now, schedule.due_at), schedule, task

    def _omit(self, leases: tuple[str, ...], since: float, cause: str) -> None:
        self.doubts.append((leases, Doubt(since, cause)))
        self.omissions.append(cause)


def make_twins(calls: list[Call], series: list[Series]) -> None:
    """Give the ticks that are here and those to come one twin key, and one route."""
    ticks = {(one.tick.origin.schedule, one.tick.job.id): one.tick for one in series}
    for call in calls:
        if call.origin.twin and (tick := ticks.get((call.origin.schedule, call.job.id))):
            call.origin = tick.origin = call.origin._replace(twin=tick.origin.twin)


def _by_schedule(tasks: set[str], limit: int) -> dict[tuple[str, str], list[JobState]]:
    """By task and schedule, the jobs that ticks have been seen for, latest first."""
    found = defaultdict[tuple[str, str], list[JobState]](list)
    for state in recent_runs.scheduled_jobs(tasks, limit):
        # The name is the schedule's, then any tenant headers. Either may have commas of its own.
        parts = state.job.name.split(", ")
        for length in range(1, len(parts) + 1):
            if length == len(parts) or "=" in parts[length]:
                found[state.task, ", ".join(parts[:length])].append(state)
    return found


def _jobs(
    spec: Spec, schedule: Schedule, expected: ScheduledJob | None, seen: list[JobState]
) -> list[ScheduledJob]:
    """A hook may add a header to a tick, and a scheduler may send one tick for each tenant."""
    # A `lease` function may work only in a worker. History then tells which leases it gives.
    expected = expected if expected and expected.lease_set else None
    seen = [state for state in seen if state.lease_set]
    if expected and (expected.job.kind == JobKind.KEYED or not seen):
        return [expected]
    # The job that the row describes has a state even if no tick has ever been of that job.
    unsent = (s for s in seen if not (s.succeeded_at or s.failed_at or s.retrying_since))
    rows_own = next((s for s in unsent if expected and s.job == expected.job), None)
    seen = [state for state in seen if state is not rows_own] or seen
    jobs: dict[str, ScheduledJob] = {}
    for state in seen:
        # A tenant that has missed two ticks which others had is gone.
        missed_at = period_after(schedule, state.seen_at)
        if missed_at == inf or period_after(schedule, missed_at) > seen[0].seen_at:
            same = expected and expected.job.name == state.job.name
            leases = expected.lease_set if expected and same else state.lease_set
            shared = expected.shared if expected else spec.shared
            sent = ScheduledJob(state.job, leases, tuple(x for x in leases if x in shared))
            jobs.setdefault(state.job.name, sent)
    return list(jobs.values())


def _tick(task: TaskStatus, schedule: Schedule, sent: ScheduledJob) -> Call:
    spec = task.facts.spec
    twin = digest(schedule.name, sent.job.id)
    origin = Origin(app=spec.app or "", schedule=schedule.name, twin=twin)
    job, leases, shared = sent
    return Call("", spec.name, Kind.TICK, spec.options, leases, "", job, shared, origin=origin)
