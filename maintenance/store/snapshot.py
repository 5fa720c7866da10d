"""Reads everything that status needs, in a fixed number of queries and without any lock."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from maintenance.conf import config, is_pattern
from maintenance.rules.calls import Call
from maintenance.rules.jobs import Job
from maintenance.rules.options import options_from
from maintenance.rules.rates import StartLog
from maintenance.rules.records import Pause, Reason, Result, Scope
from maintenance.rules.spec import Spec
from maintenance.rules.stages import CLAIMING, Stage
from maintenance.rules.states import Facts, WaitingWork

from . import database, restores, write_access
from .reading import extend_by_heartbeat, read_start_logs, unlocked_reader
from .registry import spec_from
from .rows import (
    CALL_COLUMNS,
    CLAIMING_STAGES,
    JOB_STATE_COLUMNS,
    STREAK_COLUMNS,
    WAITING_STAGES,
    call_from,
    job_state_from,
    names_from,
    streak_from,
)
from .session import Session, marks

#: A task's row may lag its runs by a second. For MAX(), or for a bound that comes from the outer
#: row, MariaDB would read every run of the task. So may MySQL, unless the order names `task` too.
_TASKS = (
    "SELECT name, spec, first_seen_at, last_success_at, CASE WHEN last_success_at IS NOT NULL THEN "
    f"(SELECT ended_at FROM maintenance_run WHERE task = t.name AND result = '{Result.SUCCEEDED}' "
    "ORDER BY task DESC, ended_at DESC LIMIT 1) END FROM maintenance_task t"
)


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    facts: dict[str, Facts]
    claims: list[Call]
    pauses: list[Pause]  # those in force, and those that any present wait has lived through
    refusal: str  # why the database would refuse writes
    leases: dict[str, StartLog]  # every lease that is declared, in use or paused


def read(known: Iterable[Spec]) -> Snapshot:
    """`known` are the tasks in this process's code, whose options win over the stored ones."""
    specs = {spec.name: spec for spec in known}
    return database.status.run(lambda session: _read(session, specs))


def start_log(lease: str) -> StartLog:
    return database.status.run(lambda session: unlocked_reader(session).start_log(lease))


def _read(session: Session, specs: dict[str, Spec]) -> Snapshot:
    facts = {name: Facts(spec) for name, spec in specs.items()}

    def of(task: str) -> Facts:
        return facts.get(task) or facts.setdefault(task, Facts(Spec(task, config().defaults)))

    # The clock first: a hold renewed after this reading cannot look expired.
    now = session.now()
    for name, spec, first_seen_at, noted_at, latest_at in session.select(_TASKS):
        last_success_at = noted_at and max(noted_at, latest_at or 0)
        facts[name] = Facts(
            specs.get(name) or spec_from(name, spec), first_seen_at, last_success_at
        )
    for row in session.select(f"SELECT {STREAK_COLUMNS} FROM maintenance_deferral"):
        of(row[0]).streak = streak_from(row)

    # Until a decision has dealt with a restore, show what that decision will make of it.
    restored = restores.is_pending(session)
    held_back = restores.AT_RISK if restored else f"stage = '{Stage.RESTORED}'"
    oldest = now
    lapsed = f"CASE WHEN stage = '{Stage.LAPSED}' THEN"
    for task, lease_set, options, since, calls, expired, restored_calls, *rest in session.select(
        "SELECT task, lease_set, options, MIN(waiting_since), COUNT(*), "
        f"COUNT(CASE WHEN stage = '{Stage.EXPIRED}' THEN 1 END), "
        f"COUNT(CASE WHEN {held_back} THEN 1 END), job_id, MIN(job_kind), MIN(job_name), "
        f"COALESCE(MIN({lapsed} queue END), MIN(queue)), "
        f"COALESCE(MIN({lapsed} '{Reason.NO_WORKER}' END), MIN(reason), ''), MIN(asleep_until) "
        f"FROM maintenance_call WHERE stage IN ({WAITING_STAGES}) AND waiting_since IS NOT NULL "
        "GROUP BY task, job_id, lease_set, options"
    ):
        known, leases = of(task), names_from(lease_set)
        job, live = Job(*rest[:3]), calls - expired
        wait = WaitingWork(leases, since, options_from(options), live, job, expired, *rest[3:])
        known.waits.append(wait)
        known.restored += restored_calls
        if restored_calls and restored and known.streak:
            known.streak.reason, known.streak.blocked_by = Reason.RESTORED.value, ""
        oldest = min(oldest, since)

    claims = _read_calls(session, of, held_back, restored=restored)

    # Most states are of healthy jobs, and those matter only to `stale_after`.
    timed = [name for name, known in facts.items() if known.spec.options.stale_after]
    for row in session.select(
        f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate "
        "WHERE COALESCE(failed_at, retrying_since, refused_since) IS NOT NULL"
        + (f" OR task IN ({marks(timed)})" if timed else ""),
        *timed,
    ):
        job_state = job_state_from(row)
        of(job_state.task).job_states.append(job_state)
        oldest = min(oldest, job_state.refused_since or now)

    rows = session.select(
        "SELECT scope, name, starts_at, ends_at, reason, actor, token FROM maintenance_pause "
        "WHERE ends_at > %s ORDER BY starts_at",
        oldest,
    )
    pauses = [Pause(*row) for row in rows]
    names = {
        *(lease for call in claims for lease in call.leases),
        *(lease for f in facts.values() for wait in f.waits for lease in wait.lease_set),
        *(lease for f in facts.values() if f.spec.fixed for lease in f.spec.leases),
        *(pause.name for pause in pauses if pause.scope == Scope.LEASE and pause.ends_at > now),
        *(name for name, rate in config().rates.items() if rate and not is_pattern(name)),
    }
    refusal = write_access.refusal(session)
    return Snapshot(now, facts, claims, pauses, refusal, _start_logs(session, names))


def _start_logs(session: Session, leases: set[str]) -> dict[str, StartLog]:
    rated = list(filter(config().rate_of, leases)) if config().rates else []
    return dict.fromkeys(leases, StartLog()) | read_start_logs(session, rated)


def _read_calls(
    session: Session, of: Callable[[str], Facts], held_back: str, *, restored: bool
) -> list[Call]:
    """Add the holds and the part-done calls to their tasks' facts. Returns the claims."""
    part_done = f"c.reported_at IS NOT NULL AND c.stage IN ({WAITING_STAGES})"
    wanted = f"(c.stage IN ({CLAIMING_STAGES}) OR {part_done}) AND NOT ({held_back})"
    claims = []
    for call in map(
        call_from, session.select(f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE {wanted}")
    ):
        if call.stage == Stage.RUNNING:
            extend_by_heartbeat(session, call)
            if call.hold_expired(session.now()) and (restored or call.hold.from_backup):
                continue
            of(call.task).holds.append(call)
        elif call.progress or call.yielded:
            of(call.task).part_done.append(call)
        if call.stage in CLAIMING:
            claims.append(call)
    return claims
