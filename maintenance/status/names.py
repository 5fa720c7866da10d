"""Finds the task, job or lease that an operator means, or suggests one."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from maintenance.exceptions import OperationError
from maintenance.rules.jobs import JobKind
from maintenance.rules.records import JobState

from .current import JobStatus, Status, TaskStatus
from .next_steps import command

_MOST_SUGGESTED = 3
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")


class UnknownNameError(OperationError):
    def __init__(self, what: str, name: str, known: Collection[str] = (), hint: str = "") -> None:
        if close := " or ".join(map(repr, suggestions(name, known))):
            hint = f"Did you mean {close}?"
        hint = hint or "`maintenance status` lists those that are."
        super().__init__(f"No {what} {name!r} is known. {hint}")


def find_task(status: Status, name: str) -> TaskStatus:
    if task := status.task(name):
        return task
    # `backup` for `shop.tasks.backup`, if only one task can be meant.
    short = [task for task in status.tasks if task.name.endswith(f".{name}")]
    if len(short) == 1:
        return short[0]
    for task in status.tasks:
        if name and any(name in (job.name, *_name_parts(job)) for job in task.jobs().values()):
            why = command("why", task.name, job=name)
            raise UnknownNameError("task", name, hint=f"It is a job of {task.name!r}: try {why}.")
    raise UnknownNameError("task", name, [task.name for task in status.tasks])


def find_jobs(task: TaskStatus, wanted: str, also: Sequence[JobState] = ()) -> list[JobStatus]:
    """Worst first: the jobs with this name or id, or else those that fit it as a pattern."""
    jobs = list(task.jobs(also=[*task.facts.job_states, *also]).values())
    found = (
        [job for job in jobs if wanted in (job.name, job.job.id)]
        or [job for job in jobs if wanted in _name_parts(job)]
        or [job for job in jobs if fnmatchcase(job.name, wanted)]
    )
    if not found:
        close = " or ".join(map(repr, suggestions(wanted, {job.name for job in jobs} - {""})))
        hint = f" Did you mean {close}?" if close else ""
        raise OperationError(
            f"Nothing is on record against a job {wanted!r} of {task.name!r}.{hint}"
        )
    return found


def jobs_on_lease(task: TaskStatus, wanted: str) -> list[JobStatus]:
    """The jobs with a lease of this name, or else with one that fits it as a pattern."""
    leased = [
        (job, {lease for finding in job.status.findings for lease in finding.lease_set})
        for job in task.jobs(also=task.facts.job_states).values()
    ]
    return [job for job, leases in leased if wanted in leases] or [
        job for job, leases in leased if any(fnmatchcase(lease, wanted) for lease in leases)
    ]


def _name_parts(job: JobStatus) -> list[str]:
    """A schedule's name or a tenant header will do alone."""
    return job.name.split(", ") if job.job.kind == JobKind.SCHEDULED else []


def check_lease(status: Status, name: str) -> None:
    """A lease is known if it is in use, or if a task declares it or a template that it fits."""
    known = {lease.name for lease in status.leases}
    if name not in known and ("*" in name or _PLACEHOLDER.search(name)):
        raise OperationError(
            f"{name!r} is a pattern, and only one lease can be named. For all of a task's "
            "leases, name the task."
        )
    known.update(lease for task in status.tasks for lease in task.facts.spec.leases)
    if name not in known and not any(_fits(name, template) for template in known):
        raise UnknownNameError("lease", name, known)


def suggestions(typed: str, known: Collection[str]) -> list[str]:
    """Letter case is ignored, and `backup` finds `shop.tasks.backup`."""
    by_spelling: dict[str, list[str]] = {}
    for name in sorted(known):
        for spelling in {name.casefold(), name.casefold().rpartition(".")[2]}:
            by_spelling.setdefault(spelling, []).append(name)
    wanted = typed.strip().casefold()
    close = [wanted] if wanted in by_spelling else get_close_matches(wanted, by_spelling)
    names = dict.fromkeys(name for spelling in close for name in by_spelling[spelling])
    return list(names)[:_MOST_SUGGESTED]


def _fits(name: str, template: str) -> bool:
    literals = _PLACEHOLDER.split(template)
    return len(literals) > 1 and bool(re.fullmatch(".+".join(map(re.escape, literals)), name))
