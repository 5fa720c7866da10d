"""Reads everything that status needs, in a fixed number of queries and without any lock."""

from collections.abc import Iterable
from dataclasses import dataclass

from maintenance.rules.records import CLAIMING, Call, Pause, Result, Stage
from maintenance.rules.spec import Spec
from maintenance.rules.states import Facts, Wait

from . import database, secondary_heartbeat
from .reading import WAITING_STAGES
from .registry import spec_from
from .rows import (
    CALL_COLUMNS,
    JOB_STATE_COLUMNS,
    STREAK_COLUMNS,
    call_from,
    job_state_from,
    names_from,
    streak_from,
)
from .session import Session

_CLAIMING_STAGES = ", ".join(f"'{stage}'" for stage in sorted(CLAIMING))


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    facts: dict[str, Facts]
    claims: list[Call]
    pauses: list[Pause]  # those in force, and those that any present wait has lived through


def read(known: Iterable[Spec], default_max_wait: float) -> Snapshot:
    """`known` are the tasks in this process's code, whose options win over the stored ones."""
    specs = {spec.name: spec for spec in known}
    return database.status.run(lambda session: _read(session, specs, default_max_wait))


def _read(session: Session, specs: dict[str, Spec], default_max_wait: float) -> Snapshot:
    facts = {name: Facts(spec) for name, spec in specs.items()}

    def of(task: str) -> Facts:
        return facts.get(task) or facts.setdefault(task, Facts(Spec(task, default_max_wait)))

    # The clock first: a hold renewed after this reading cannot look expired.
    now = session.now()
    for name, spec, first_seen_at, last_success_at in session.select(
        "SELECT name, spec, first_seen_at, COALESCE((SELECT MAX(ended_at) FROM maintenance_run "
        f"WHERE task = t.name AND ended_at > t.last_success_at AND result = '{Result.SUCCEEDED}'), "
        "last_success_at) FROM maintenance_task t"
    ):
        facts[name] = Facts(
            specs.get(name) or spec_from(name, spec), first_seen_at, last_success_at
        )
    for row in session.select(f"SELECT {STREAK_COLUMNS} FROM maintenance_deferral"):
        of(row[0]).streak = streak_from(row)

    oldest = now
    for task, lease_set, max_wait, window, since, calls in session.select(
        "SELECT task, lease_set, max_wait, MIN(start_window), MIN(waiting_since), COUNT(*) "
        f"FROM maintenance_call WHERE stage IN ({WAITING_STAGES}) AND waiting_since IS NOT NULL "
        "GROUP BY task, lease_set, max_wait"
    ):
        of(task).waits.append(Wait(names_from(lease_set), since, max_wait, window or "", calls))
        oldest = min(oldest, since)

    sql = f"SELECT {CALL_COLUMNS} FROM maintenance_call c WHERE c.stage IN ({_CLAIMING_STAGES})"
    claims = [call_from(row) for row in session.select(sql)]
    for call in claims:
        if call.stage == Stage.RUNNING:
            alive = secondary_heartbeat.alive_until(session, call.token, call.lease_ttl)
            call.held_until = max(call.held_until or 0, alive)
            of(call.task).holds.append(call)

    for row in session.select(f"SELECT {JOB_STATE_COLUMNS} FROM maintenance_jobstate"):
        job_state = job_state_from(row)
        of(job_state.task).job_states.append(job_state)
        oldest = min(oldest, job_state.refused_since or now)

    pauses = session.select(
        "SELECT scope, name, starts_at, ends_at, reason, actor FROM maintenance_pause "
        "WHERE ends_at > %s ORDER BY starts_at",
        oldest,
    )
    return Snapshot(now, facts, claims, [Pause(*row) for row in pauses])
