"""The latest runs of some jobs, for a forecast. It takes no lock, and reads only so far back."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from maintenance.rules.jobs import JobKind
from maintenance.rules.rates import StartLog
from maintenance.rules.records import JobState, Result

from . import database
from .batching import batches
from .reading import read_start_logs
from .rows import JOB_STATE_COLUMNS, job_state_from
from .session import Row, Statement, marks

CALLS_PER_JOB = 10
#: SQLite joins at most 500 queries in one, and takes at most 32,766 parameters.
_TASKS_AT_ONCE, _IDS_AT_ONCE = 100, 5000
#: PostgreSQL compiles a statement that is to read over about 25,000 runs, and for a union of many
#: queries that takes ten times as long as the reading.
_RUNS_AT_ONCE = 10_000
_DEEP_SEARCHES = 2
_ENDED = f"'{Result.SUCCEEDED}', '{Result.FAILED}', '{Result.IGNORED}'"


class LastHold(NamedTuple):
    """The hold in which a call came to its end."""

    job_id: str
    call_id: str
    arrived_at: float
    ended_at: float
    seconds: float
    result: str
    waited: bool  # as a call that had stepped aside always has


class EarlierHold(NamedTuple):
    """A hold after which its call was parked."""

    call_id: str
    arrived_at: float
    ended_at: float
    seconds: float
    result: str
    rival_waited: float  # by its end, for the call that had the lease next


class _Search(NamedTuple):
    task: str
    job_ids: Sequence[str]
    depth: int  # how many of the task's latest runs it goes through


def ended(jobs: Mapping[str, Collection[str]], depth: int) -> dict[str, list[LastHold]]:
    """By job id, its latest calls, newest first. `jobs` are ids by task.

    History has no index by job, so a rare job's runs lie among its task's others. The search for
    those goes through `depth` runs in all.
    """
    found: dict[str, list[LastHold]] = {}
    wanted = {task: list(ids) for task, ids in jobs.items()}
    for search in range(1 + _DEEP_SEARCHES):
        searches = [
            _Search(task, ids, depth // len(wanted) if search else 2 * CALLS_PER_JOB * len(ids))
            for task, ids in wanted.items()
        ]
        holds = defaultdict[str, list[LastHold]](list)
        for hold in sorted(map(LastHold._make, _rows(searches)), key=lambda hold: -hold.ended_at):
            holds[hold.job_id].append(hold)
        found |= {job: own[:CALLS_PER_JOB] for job, own in holds.items()}
        missing = {task: [job for job in ids if job not in found] for task, ids in wanted.items()}
        # Searching again helps only where other jobs filled the last answer.
        wanted = {t: ids for t, ids in missing.items() if ids and (not search or ids != wanted[t])}
    return found


def earlier_holds(call_ids: Sequence[str], limit: int) -> list[EarlierHold]:
    following = (
        "SELECT n.waiting_since FROM maintenance_run n WHERE n.lease = r.lease "
        "AND n.ended_at > r.ended_at ORDER BY n.ended_at LIMIT 1"
    )
    rows = (
        row
        for ids in batches(call_ids, _IDS_AT_ONCE)
        for row in database.status.select(
            f"SELECT call_id, arrived_at, ended_at, ended_at - started_at, result, "
            f"ended_at - ({following}) FROM maintenance_run r "
            f"WHERE call_id IN ({marks(ids)}) AND is_first "
            f"AND result IN ('{Result.YIELDED}', '{Result.DEFERRED}') LIMIT {limit:d}",
            *ids,
        )
    )
    return [EarlierHold._make((*row[:5], max(0, row[5] or 0))) for row in islice(rows, limit)]


def scheduled_jobs(tasks: Collection[str], limit: int) -> list[JobState]:
    """The jobs that these tasks' schedules have sent, those seen last first."""
    if not tasks:
        return []
    sql = (
        f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE task IN ({marks(tasks)}) "
        f"AND kind = '{JobKind.SCHEDULED}' ORDER BY seen_at DESC LIMIT {limit:d}"
    )
    return list(map(job_state_from, database.status.select(sql, *tasks)))


def start_logs(leases: Sequence[str]) -> dict[str, StartLog]:
    return database.status.run(lambda session: read_start_logs(session, leases)) if leases else {}


def _latest(task: str, job_ids: Sequence[str], depth: int) -> Statement:
    runs = (
        "SELECT job_id, call_id, arrived_at, ended_at, ended_at - started_at AS seconds, result, "
        "waiting_since IS NOT NULL AS waited, is_first FROM maintenance_run WHERE task = %s "
        f"ORDER BY ended_at DESC LIMIT {depth:d}"
    )
    return Statement(
        f"SELECT {', '.join(LastHold._fields)} FROM ({runs}) runs WHERE is_first "
        f"AND result IN ({_ENDED}) AND job_id IN ({marks(job_ids)}) "
        f"ORDER BY ended_at DESC LIMIT {CALLS_PER_JOB * len(job_ids)}",
        (task, *job_ids),
    )


def _rows(searches: Sequence[_Search]) -> Iterator[Row]:
    for batch in _batches(searches):
        sql = " UNION ALL ".join(f"SELECT * FROM ({query.sql}) latest" for query in batch)
        yield from database.status.select(
            sql, *(param for query in batch for param in query.params)
        )


def _batches(searches: Sequence[_Search]) -> Iterator[list[Statement]]:
    batch, runs = list[Statement](), 0
    for search in searches:
        if batch and (len(batch) == _TASKS_AT_ONCE or runs + search.depth > _RUNS_AT_ONCE):
            yield batch
            batch, runs = [], 0
        batch.append(_latest(*search))
        runs += search.depth
    if batch:
        yield batch
