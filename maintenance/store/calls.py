"""Looks up single calls for operators. It takes no lock."""

from collections.abc import Collection

from maintenance.rules.calls import Call
from maintenance.rules.records import JobState
from maintenance.rules.stages import Stage

from . import database
from .rows import CALL_COLUMNS, CLAIMING_STAGES, UNSTARTED_STAGES, WAITING_STAGES, call_from
from .session import marks

#: The place of an expired tick is no call.
_PARKED = f"c.task = %s AND c.stage IN ({UNSTARTED_STAGES}) AND c.stage <> '{Stage.EXPIRED}'"


def find(wanted: str) -> list[Call]:
    """The calls with this id of ours, or else of Celery's, which a call and its retry share."""
    alive = f"c.stage NOT IN ('{Stage.DROPPED}', '{Stage.EXPIRED}')"
    return _where(f"c.id = %s AND {alive}", wanted) or _where(f"c.task_id = %s AND {alive}", wanted)


def parked(task: str, job_ids: Collection[str] | None, start: int, count: int) -> list[Call]:
    """Oldest first. With no `job_ids`, those of every job."""
    order = f"ORDER BY c.arrived_at, c.id LIMIT {count:d} OFFSET {start:d}"
    return _where(f"{_of_jobs(job_ids)} {order}", task, *job_ids or ())


def further_back(tasks: Collection[str], limit: int) -> list[Call]:
    """The waiting calls that claim no lease yet, as far as possible those that go first."""
    if not tasks:
        return []
    first = (
        f"SELECT id FROM maintenance_call WHERE task IN ({marks(tasks)}) "
        f"AND stage IN ({WAITING_STAGES}) AND stage NOT IN ({CLAIMING_STAGES}) "
        f"ORDER BY stage = '{Stage.BEHIND}', position, sequence LIMIT {limit:d}"
    )
    return _where(f"c.id IN (SELECT id FROM ({first}) soonest)", *tasks)


def count_parked(task: str, job_ids: Collection[str] | None) -> int:
    sql = f"SELECT COUNT(*) FROM maintenance_call c WHERE {_of_jobs(job_ids)}"
    return int(database.status.select(sql, task, *job_ids or ())[0][0])


def jobs_set_aside(task: str) -> list[JobState]:
    """Those with a tick that is parked but does not wait, which the status knows nothing of."""
    ticks = _where(f"c.task = %s AND c.stage IN ('{Stage.STANDBY}', '{Stage.SUSPENDED}')", task)
    return [JobState(job=tick.job, task=task, lease_set=tick.lease_set) for tick in ticks]


def _of_jobs(job_ids: Collection[str] | None) -> str:
    if job_ids is None:
        return _PARKED
    return f"{_PARKED} AND c.job_id IN ({marks(job_ids) or 'NULL'})"


def _where(condition: str, *params: object) -> list[Call]:
    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE {condition}"
    return list(map(call_from, database.status.select(sql, *params)))
