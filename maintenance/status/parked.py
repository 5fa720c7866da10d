"""The parked calls of a task or of some of its jobs."""

from dataclasses import dataclass

from maintenance.exceptions import OperationError
from maintenance.rules.calls import Call
from maintenance.rules.records import Reason
from maintenance.rules.stages import Asleep, Stage
from maintenance.store import calls

from .current import TaskStatus
from .names import find_jobs
from .rates import describe_rate_wait

_STAGES = {
    Stage.READY: "next in line",
    Stage.BACKLOG: "behind other jobs",
    Stage.BEHIND: "behind its own job",
    Stage.GRANTED: "woken",
    Stage.LAPSED: "woken, but no worker has taken it",
    Stage.RESTORED: "restored from a backup",
    Stage.STANDBY: "runs if its running twin does not succeed",
    Stage.SUSPENDED: "its schedule is off",
}


@dataclass(frozen=True)
class ParkedCalls:
    """Oldest first. It reads only the slice that is asked for, so a paginator can take it."""

    task: str
    job_ids: list[str] | None

    @classmethod
    def of(cls, task: TaskStatus, job: str | None) -> "ParkedCalls":
        """`job` is a name, an id or a pattern."""
        if job is None:
            return cls(task.name, None)
        jobs = find_jobs(task, job, also=calls.jobs_set_aside(task.name))
        return cls(task.name, [found.job.id for found in jobs])

    def count(self) -> int:
        return calls.count_parked(self.task, self.job_ids)

    def __getitem__(self, part: slice) -> list[Call]:
        start = part.start or 0
        return calls.parked(self.task, self.job_ids, start, part.stop - start)


def describe_stage(call: Call, now: float) -> str:
    if isinstance(call.state, Asleep):
        if call.state.reason == Reason.RATE_LIMITED:
            return "asleep: it awaits the task's rate_limit"
        return f"asleep: {call.state.reason}"
    return describe_rate_wait(call, now) or _STAGES.get(call.stage, call.stage)


def find_calls(wanted: str) -> list[Call]:
    if found := calls.find(wanted):
        return found
    raise OperationError(
        f"No running or parked call has the id {wanted!r}. It may have ended. Nothing was done."
    )
