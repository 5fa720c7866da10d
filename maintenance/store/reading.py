"""The queries behind a decision. Each reads a bounded number of rows through an index."""

from collections.abc import Collection, Sequence
from functools import cached_property

from maintenance.conf import config
from maintenance.rules import backlog
from maintenance.rules.calls import Call, Kind
from maintenance.rules.rates import StartLog
from maintenance.rules.records import JobState, PastRun, Pause, Result, Streak
from maintenance.rules.stages import Stage

from .batching import batches
from .locks import Locks, Reach, needs_queue_lock
from .rows import (
    CALL_COLUMNS,
    JOB_STATE_COLUMNS,
    STREAK_COLUMNS,
    WAITING_STAGES,
    call_from,
    job_state_from,
    start_log_from,
    streak_from,
)
from .secondary_heartbeat import alive_until
from .session import Row, Session, Statement, marks

CLAIMED_CALLS = "maintenance_claim q JOIN maintenance_call c ON c.id = q.call_id"
_LOGS_PER_QUERY = 10_000


def calls_query(ids: Collection[str]) -> Statement:
    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE c.id IN ({marks(ids)})"
    return Statement(sql, tuple(ids))


def claims_query(leases: Collection[str]) -> Statement:
    sql, params = claimants_query(leases)
    joined = f"({sql}) q JOIN maintenance_call c ON c.id = q.call_id"
    return Statement(f"SELECT {CALL_COLUMNS} FROM {joined}", params)


def start_log_query(lease: str) -> Statement:
    sql = "SELECT entries, matters_until FROM maintenance_startlog WHERE lease = %s"
    return Statement(sql, (lease,))


def twins_query(keys: Sequence[str]) -> Statement:
    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE c.twin IN ({marks(keys)})"
    return Statement(sql, tuple(keys))


def backlog_query(key: str, limit: int) -> Statement:
    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE c.backlog = %s"
    return Statement(f"{sql} ORDER BY c.position, c.sequence {_limit_clause(limit)}", (key,))


def longest_deferred_query(task: str, limit: int) -> Statement:
    return Statement(
        "SELECT id, deferred_since FROM maintenance_call WHERE task = %s "
        f"AND deferred_since IS NOT NULL AND stage IN ({WAITING_STAGES}) "
        f"ORDER BY deferred_since {_limit_clause(limit, 16)}",
        (task,),
    )


def refusals_query(task: str, limit: int) -> Statement:
    return Statement(
        f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE task = %s "
        f"AND refused_since IS NOT NULL ORDER BY refused_since {_limit_clause(limit)}",
        (task,),
    )


def _limit_clause(limit: int, step: int = 4) -> str:
    """Rounded up, so that one answer, asked for in advance, serves the whole decision."""
    return f"LIMIT {(limit + step - 1) // step * step}"


def heads_query(job_backlog: str) -> Statement:
    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE c.job_backlog = %s"
    return Statement(sql, (job_backlog,))


def results_query(call_id: str) -> Statement:
    return Statement(
        "SELECT fence, result, token FROM maintenance_run WHERE call_id = %s", (call_id,)
    )


def job_state_query(job_id: str) -> Statement:
    return Statement(
        f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate WHERE id = %s", (job_id,)
    )


def streaks_query(tasks: Collection[str]) -> Statement:
    sql = f"SELECT {STREAK_COLUMNS} FROM maintenance_deferral WHERE task_name IN ({marks(tasks)})"
    return Statement(sql, tuple(sorted(tasks)))


def claimants_query(leases: Collection[str]) -> Statement:
    """Of the shared holders just one, to show that there are any."""
    sql = f"SELECT call_id, held_shared FROM maintenance_claim WHERE lease IN ({marks(leases)})"
    one = f"SELECT * FROM ({sql} AND held_shared = TRUE LIMIT 1) s"
    return Statement(f"{sql} AND held_shared = FALSE UNION ALL {one}", tuple(sorted(leases)) * 2)


def pauses_query(session: Session) -> Statement:
    # A moment's margin, as this reading of the clock may be later than the decision's own.
    return Statement(
        "SELECT scope, name, starts_at, ends_at, '', '', token FROM maintenance_pause "
        f"WHERE ends_at > (SELECT {session.dialect.clock} - 60)"
    )


def opening_queries(
    session: Session, call: Call, *, contended: bool, woken: bool
) -> list[Statement]:
    """What any decision about this call reads first."""
    if woken and not contended:  # its start is presumed
        return [calls_query([call.id]), pauses_query(session)]
    running = call.stage == Stage.RUNNING
    logs = [start_log_query(lease) for lease in call.leases if config().rate_of(lease)]
    if not contended:
        last = [streaks_query([call.task])] if running else [pauses_query(session), *logs]
        return [claimants_query(call.lease_set), calls_query([call.id]), *last]
    own = [] if running or woken else [calls_query([call.id])]
    queries = [
        claims_query(call.lease_set),
        pauses_query(session),
        streaks_query([call.task]),
        *own,
        *logs,
    ]
    if call.kind == Kind.INLINE or not session.batches:
        return queries
    if not woken:
        queries += _backlog_queries(call)
    if running and call.wait:
        queries += [longest_deferred_query(call.task, 1), refusals_query(call.task, 1)]
    return [*queries, backlog_query(backlog.task_key(call), 1)]


def _backlog_queries(call: Call) -> list[Statement]:
    """Who may move up when the call leaves its place."""
    keys = [job := backlog.job_key(call), *(backlog.task_key(call, x) for x in call.leases)]
    return [heads_query(job), *(backlog_query(key, 1) for key in keys)]


def unlocked_reader(session: Session) -> "Reader":
    """For the clock, pauses and history, which can be read without any lock."""
    return Reader(session, Locks(session, Reach.LEASES, ()))


def read_start_logs(session: Session, leases: Sequence[str]) -> dict[str, StartLog]:
    """By lease, for those that have one. It takes no lock."""
    sql = "SELECT lease, entries, matters_until FROM maintenance_startlog WHERE lease IN"
    return {
        row[0]: start_log_from(row[1:])
        for batch in batches(leases, _LOGS_PER_QUERY)
        for row in session.select(f"{sql} ({marks(batch)})", *batch)
    }


def extend_by_heartbeat(session: Session, call: Call) -> None:
    """A holder whose renewals are blocked may be showing in another way that it lives."""
    if call.hold_expired(session.now()):
        alive = alive_until(session, call.token, call.options.lease_ttl)
        call.amend(held_until=max(call.hold.held_until, alive))


class Reader:
    """The `Source` of a decision. It takes the locks that what it reads calls for."""

    def __init__(self, session: Session, locks: Locks, counter: int = 0) -> None:
        self._session, self._locks, self._counter = session, locks, counter
        self.met_waiters = False
        self._unshared: set[str] = set()

    @cached_property
    def _now(self) -> float:
        return self._session.now()

    def now(self) -> float:
        return self._now

    def counter(self) -> int:
        return self._counter

    def pauses(self) -> Sequence[Pause]:
        return [
            Pause(*row)
            for row in self._session.rows(pauses_query(self._session))
            if row[3] > self._now
        ]

    def calls(self, ids: Collection[str]) -> list[Call]:
        return self.matching(calls_query(ids)) if ids else []

    def claims(self, leases: Collection[str]) -> list[Call]:
        if self._locks.reach != Reach.LEASES:
            self._locks.take(leases, claims_query(leases))
            calls = self.matching(claims_query(leases))
            any_shared = any(call.shared and call.stage == Stage.RUNNING for call in calls)
        else:
            self._locks.take(leases, claimants_query(leases))
            # Usually there is nobody, or just the caller, and planning the join costs more.
            rows = self._session.rows(claimants_query(leases))
            calls = self.calls({call_id for call_id, shared in rows if not shared})
            any_shared = any(shared for _, shared in rows)
        if not any_shared:
            self._unshared.update(leases)
        return calls

    def shared_holders(self, lease: str, limit: int) -> list[Call]:
        if lease in self._unshared:
            return []
        sql = f"SELECT {CALL_COLUMNS} FROM {CLAIMED_CALLS} WHERE q.lease = %s"
        first = f"{sql} AND q.held_shared = TRUE ORDER BY q.call_id LIMIT {limit}"
        return self.matching(Statement(first, (lease,)))

    def start_log(self, lease: str) -> StartLog:
        rows = self._session.rows(start_log_query(lease))
        return start_log_from(rows[0]) if rows else StartLog()

    def twins(self, keys: Sequence[str]) -> list[Call]:
        return self.matching(twins_query(keys))

    def backlog(self, key: str, limit: int) -> list[Call]:
        return self._calls_from(self._session.rows(backlog_query(key, limit))[:limit])

    def backlogged_heads(self, job_backlog: str) -> list[Call]:
        return self.matching(heads_query(job_backlog))

    def expect_backlogs(self, call: Call) -> None:
        self._session.expect(*_backlog_queries(call))

    def waking(self, task: str, app: str, queue: str, limit: int) -> list[str]:
        # COALESCE keeps the planner from the task's index, which lists its whole backlog.
        rows = self._session.select(
            "SELECT id FROM maintenance_call WHERE wake_at > 0 AND COALESCE(task, '') = %s "
            f"AND queue = %s AND app = %s AND stage <> '{Stage.DROPPED}' AND started_at IS NULL "
            f"ORDER BY wake_at LIMIT {limit}",
            *(task, queue, app),
        )
        return [call_id for (call_id,) in rows]

    def where(self, condition: str, *params: object) -> list[Call]:
        sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE {condition}"
        return self.matching(Statement(sql, params))

    def matching(self, query: Statement) -> list[Call]:
        calls = self._calls_from(self._session.rows(query))
        # These change under the locks of their own leases alone, or if watched, of the task's name.
        running = (call.leases or (call.task,) for call in calls if not needs_queue_lock(call))
        unlocked = [names[0] for names in running if not self._locks.cover_one_of(names, query)]
        if unlocked:
            self._locks.take(unlocked, query)
            return self.matching(query)
        expired = [call.id for call in calls if call.hold_expired(self._now)]
        if expired:
            self._locks.need_queue()
            # Renewals take no lock. Lock the rows, so that none slips in before a takeover.
            sql = f"SELECT id, held_until FROM maintenance_call WHERE id IN ({marks(expired)})"
            latest = dict(self._session.select(sql + self._session.dialect.row_lock, *expired))
            for call in calls:
                if latest.get(call.id):
                    call.amend(held_until=latest[call.id])
                    extend_by_heartbeat(self._session, call)
        return calls

    def _calls_from(self, rows: list[Row]) -> list[Call]:
        calls = [call_from(row) for row in rows]
        if any(map(needs_queue_lock, calls)):
            self.met_waiters = True
            self._locks.need_queue()
        return calls

    def longest_deferred(self, task: str, limit: int) -> list[tuple[str, float]]:
        return self._session.rows(longest_deferred_query(task, limit))[:limit]

    def streaks(self, tasks: Collection[str]) -> list[Streak]:
        rows = self._session.rows(streaks_query(tasks))
        if rows:
            self._locks.need_queue()
        return [streak_from(row) for row in rows]

    def refusals(self, task: str, limit: int) -> list[JobState]:
        rows = self._session.rows(refusals_query(task, limit))[:limit]
        return [job_state_from(row) for row in rows]

    def job_state(self, job_id: str) -> JobState | None:
        rows = self._session.rows(job_state_query(job_id))
        return job_state_from(rows[0]) if rows else None

    def results(self, call_id: str) -> list[PastRun]:
        return sorted(map(PastRun._make, self._session.rows(results_query(call_id))))

    def twin_succeeded(self, task: str, twin: str, arrived_after: float) -> bool:
        return bool(
            self._session.select(
                "SELECT 1 FROM maintenance_run WHERE task = %s AND ended_at > %s AND twin = %s "
                "AND COALESCE(arrived_at, started_at) > %s "
                f"AND result = '{Result.SUCCEEDED}' LIMIT 1",
                *(task, arrived_after, twin, arrived_after),
            )
        )
