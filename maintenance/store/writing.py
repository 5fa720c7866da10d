"""Writes a decision's changes."""

from collections.abc import Iterable

from maintenance.rules.calls import Call
from maintenance.rules.decision import CallChange, Changes
from maintenance.rules.limits import storable
from maintenance.rules.records import Streak
from maintenance.values import model_datetime

from .rows import call_row, column_value, job_state_row, streak_row
from .session import Session, marks

_FAILURE_COLUMNS = ("id", "kind", "name", "task", "lease_set", "failed_at", "failure")


def save(session: Session, changes: Changes) -> None:
    _save_calls(session, changes.calls)
    _save_claims(session, changes.calls)
    if changes.streaks:
        _save_streaks(session, changes.streaks)
    for lease, (entries, until) in changes.start_logs.items():
        row = {"lease": lease, "entries": column_value(entries), "matters_until": until}
        session.upsert("maintenance_startlog", "lease", [row], ["entries", "matters_until"])
    _save_job_states(session, changes)
    _save_history(session, changes)


def _save_calls(session: Session, changes: list[CallChange]) -> None:
    removed = [before for before, after in changes if before and not after]
    session.delete("maintenance_call", "id", [call.id for call in removed])
    session.delete("maintenance_message", "call_id", [c.id for c in removed if c.has_message])

    # Calls that changed alike, as when they are sent to the back, share one statement.
    updates: dict[tuple[tuple[str, object], ...], list[str]] = {}
    for before, after in changes:
        if after and before:
            old, new = call_row(before), call_row(after)
            changed = tuple((k, new.get(k)) for k in old | new if old.get(k) != new.get(k))
            updates.setdefault(changed, []).append(after.id)
        elif after:
            session.insert("maintenance_call", [call_row(after)])
    for changed, ids in updates.items():
        columns = ", ".join(f"{name} = %s" for name, _ in changed)
        session.write(
            f"UPDATE maintenance_call SET {columns} WHERE id IN ({marks(ids)})",
            *(value for _, value in changed),
            *ids,
        )


def _save_claims(session: Session, changes: list[CallChange]) -> None:
    def claims(calls: Iterable[Call | None]) -> dict[str, tuple[tuple[str, bool], ...]]:
        listed = (call for call in calls if call and call.listed)
        return {c.id: tuple((lease, c.holds_shared(lease)) for lease in c.listed) for c in listed}

    before, after = claims(old for old, _ in changes), claims(new for _, new in changes)
    if gone := dict(before.items() - after.items()):
        leases = {lease for listed in gone.values() for lease, _ in listed}
        session.write(
            "DELETE FROM maintenance_claim "
            f"WHERE lease IN ({marks(leases)}) AND held_shared IN (FALSE, TRUE) "
            f"AND call_id IN ({marks(gone)})",
            *leases,
            *gone,
        )
    new = after.items() - before.items()
    rows = [
        {"lease": lease, "held_shared": shared, "call_id": call_id}
        for call_id, listed in new
        for lease, shared in listed
    ]
    session.insert("maintenance_claim", rows)


def _save_streaks(session: Session, streaks: dict[str, Streak | None]) -> None:
    session.delete("maintenance_deferral", "task_name", [t for t, s in streaks.items() if not s])
    adapt = session.connection.ops.adapt_datetimefield_value
    rows = [
        {
            **streak_row(streak),
            "deferred_since": adapt(model_datetime(streak.since)),
            "deferred_at": adapt(model_datetime(streak.latest)),
        }
        for streak in streaks.values()
        if streak
    ]
    if rows:
        session.upsert("maintenance_deferral", "task_name", rows, list(rows[0])[1:])


def _save_job_states(session: Session, changes: Changes) -> None:
    for task, kinds, job_id in changes.cleared:
        sql = f"DELETE FROM maintenance_jobstate WHERE task = %s AND kind IN ({marks(kinds)})"
        only = [job_id] if job_id else []
        session.write(f"{sql}{' AND id = %s' if only else ''}", task, *map(str, kinds), *only)
    states = changes.job_states
    session.delete("maintenance_jobstate", "id", [job for job, kept in states.items() if not kept])
    if rows := [job_state_row(state) for state in states.values() if state]:
        session.upsert("maintenance_jobstate", "id", rows, list(rows[0])[1:])
    latest = {state.job.id: job_state_row(state) for state in changes.failures}
    if rows := [{name: row[name] for name in _FAILURE_COLUMNS} for row in latest.values()]:
        session.upsert("maintenance_failure", "id", rows, _FAILURE_COLUMNS[1:])


def _save_history(session: Session, changes: Changes) -> None:
    runs = [
        {
            "task": call.task,
            "lease": lease,
            "is_first": position == 0,
            "shared": lease in call.shared,
            "call_id": call.id,
            "task_id": call.origin.task_id,
            "twin": call.origin.twin,
            "token": call.token,
            "job_id": call.job.id,
            "job_name": call.job.name,
            "arrived_at": call.arrived_at,
            "fence": call.hold.fence,
            "waiting_since": call.wait and call.wait.waiting_since,
            "started_at": call.hold.started_at,
            "ended_at": ended_at,
            "result": str(result),
            "error": storable(error),
            "host": call.hold.host,
            "pid": call.hold.pid,
        }
        for call, result, ended_at, error in changes.runs
        for position, lease in enumerate(call.leases or ("",))
    ]
    session.insert("maintenance_run", runs)
    session.insert("maintenance_droppedtick", [tick._asdict() for tick in changes.dropped_ticks])
    streaks = [
        {
            "task": streak.task,
            "lease_set": column_value(streak.lease_set),
            "opened_at": streak.opened_at,
            "ended_at": ended_at,
            "how": str(how),
            "count": streak.count,
            "max_wait": streak.max_wait,
            "longest_wait": streak.longest_wait,
            "costs": column_value(streak.costs),
        }
        for streak, how, ended_at in changes.ended_streaks
    ]
    session.insert("maintenance_paststreak", streaks)
