"""What an operator can do. The admin and the commands both come here, so both leave a record."""

from maintenance.exceptions import OperationError
from maintenance.rules.calls import Call
from maintenance.rules.limits import LimitError, checked_name, seconds
from maintenance.rules.records import Pause, Scope
from maintenance.rules.stages import Stage
from maintenance.rules.states import State
from maintenance.status.current import Status, TaskStatus, read_status
from maintenance.status.names import find_jobs, jobs_on_lease
from maintenance.store import database, operations, sweeping
from maintenance.store.auditing import Operator
from maintenance.store.operations import ClearedJobs
from maintenance.wording import duration

from . import clocks

REASON_LENGTH = 1000


def operator(actor: str, reason: str = "") -> Operator:
    reason = reason.strip()
    if len(reason) > REASON_LENGTH:
        raise LimitError(
            f"The reason has {len(reason):,} characters; the limit is {REASON_LENGTH:,}."
        )
    return Operator(actor, reason.replace("\x00", "").encode(errors="replace").decode())


def pause(
    scope: Scope,
    name: str,
    length: float,
    by: Operator,
    token: str = "",
    detail: str = "",
    *,
    may_shorten: bool = True,
    status: Status | None = None,
) -> Pause:
    """A caller that has just read the `status` saves reading it again."""
    length = seconds(length, "A pause")
    task = (status or read_status()).task(name) if scope == Scope.TASK else None
    if task and task.facts.spec.watched:
        raise OperationError(
            f"{name!r} is only watched, so no pause holds it back. Disable its schedule instead."
        )
    detail = detail or f"for {duration(length)}"
    with database.main.kept_open():
        paused = operations.pause(
            scope, _target(scope, name), length, by, detail, token, may_shorten=may_shorten
        )
        sweeping.sweep_calls()
    return paused


def resume(scope: Scope, name: str, by: Operator) -> None:
    if not operations.resume(scope, _target(scope, name), by):
        raise OperationError(f"There is no pause of {describe_target(scope, name)}.")
    sweeping.sweep_calls()


def release(lease: str, fence: int, by: Operator) -> Call:
    """End one hold by force. Its work may run on until its process next renews."""
    held = operations.release(checked_name(lease, "lease name"), fence, by)
    if held is None:
        raise OperationError(
            f"Hold {fence} of {lease!r} has ended, or the lease has another holder now. "
            "Nothing was released."
        )
    return held


def cancel(call: Call, by: Operator) -> str:
    """Drop a parked call, or have a running one stop. Returns a sentence that says which."""
    call = operations.cancel(call, by)
    what = f"call {call.public_id} of {call.task}"
    if call.stage != Stage.RUNNING:
        return f"Dropped the parked {what}."
    doubt = "" if call.hold.checkpoint_at else " It has made none yet, and may run to its end."
    return f"Told the running {what} to stop at its next checkpoint.{doubt}"


def forget(task: str, by: Operator) -> int:
    """Drop a task's waiting calls, streak and state. Returns how many calls were dropped."""
    dropped = operations.forget(checked_name(task, "task name"), by)
    clocks.start()
    return dropped


def forget_jobs(
    task: TaskStatus, by: Operator, *, job: str | None = None, lease: str | None = None
) -> int:
    """Clear the failures, lateness and given-up work of some jobs, and drop no call.

    `job` and `lease` are names or patterns. With neither, it clears every failure and no more.
    """
    jobs = choose_jobs(task, job=job, lease=lease)
    if jobs.late:
        clocks.start()  # a schedule may have no stored state yet
    if cleared := operations.forget_jobs(task.name, jobs, by):
        return cleared
    raise OperationError(f"Nothing is on record against {task.name!r} ({jobs.what}).")


def choose_jobs(task: TaskStatus, *, job: str | None, lease: str | None = None) -> ClearedJobs:
    if job is not None:
        chosen = find_jobs(task, checked_name(job, "job name"))
        what = f"job {chosen[0].name or job if len(chosen) == 1 else job}"
    elif lease is not None:
        chosen, what = jobs_on_lease(task, checked_name(lease, "lease name")), f"on lease {lease}"
    else:
        chosen, what = list(task.jobs().values()), "failures"
    failures_only = job is None and lease is None
    late = {
        one.job.id: finding.detail
        for one in chosen
        for finding in one.status.findings
        if finding.state == State.OVERDUE and finding.detail and not failures_only
    }
    return ClearedJobs({one.job.id for one in chosen}, late, failures_only, what)


def describe_target(scope: str, name: str) -> str:
    return "everything" if scope == Scope.ALL else f"the {scope} {name!r}"


def _target(scope: Scope, name: str) -> str:
    return "" if scope == Scope.ALL else checked_name(name, f"{scope} name")
