"""Writes what a decision has changed."""

from maintenance.rules.decision import Decision
from maintenance.rules.limits import storable
from maintenance.rules.records import CLAIMING, Call
from maintenance.values import model_datetime

from .rows import call_changes, column_value, job_state_id, job_state_row, streak_row
from .session import Session, marks


def save(session: Session, decision: Decision) -> None:
    _save_calls(session, decision)
    _save_claims(session, decision)
    if any(decision.streaks.values()) or decision.stored_streaks:
        _save_streaks(session, decision)
    _save_job_states(session, decision)
    _save_history(session, decision)


def _save_calls(session: Session, decision: Decision) -> None:
    removed = [call for call in decision.stored_calls.values() if call.id not in decision.calls]
    session.delete("maintenance_call", "id", [call.id for call in removed])
    session.delete("maintenance_message", "call_id", [c.id for c in removed if c.has_message])

    # Calls that changed alike, as in a restamp, share one statement.
    updates: dict[tuple[tuple[str, object], ...], list[str]] = {}
    for call in decision.calls.values():
        stored = decision.stored_calls.get(call.id)
        if stored is None:
            session.insert("maintenance_call", [call_changes(call, None)])
        elif call != stored:
            updates.setdefault(tuple(call_changes(call, stored).items()), []).append(call.id)
    for changes, ids in updates.items():
        columns = ", ".join(f"{name} = %s" for name, _ in changes)
        session.write(
            f"UPDATE maintenance_call SET {columns} WHERE id IN ({marks(ids)})",
            *(value for _, value in changes),
            *ids,
        )


def _save_claims(session: Session, decision: Decision) -> None:
    def claiming(calls: dict[str, Call]) -> dict[str, tuple[str, ...]]:
        return {c.id: c.leases for c in calls.values() if c.stage in CLAIMING and c.leases}

    before, after = claiming(decision.stored_calls), claiming(decision.calls)
    if gone := before.keys() - after.keys():
        leases = {lease for call_id in gone for lease in before[call_id]}
        session.write(
            "DELETE FROM maintenance_claim "
            f"WHERE lease IN ({marks(leases)}) AND call_id IN ({marks(gone)})",
            *leases,
            *gone,
        )
    new = after.keys() - before.keys()
    rows = [{"lease": lease, "call_id": call_id} for call_id in new for lease in after[call_id]]
    session.insert("maintenance_claim", rows)


def _save_streaks(session: Session, decision: Decision) -> None:
    ended = [task for task in decision.stored_streaks if decision.streaks[task] is None]
    session.delete("maintenance_deferral", "task_name", ended)
    adapt = session.connection.ops.adapt_datetimefield_value
    rows = [
        {
            **streak_row(streak),
            "deferred_since": adapt(model_datetime(streak.since)),
            "deferred_at": adapt(model_datetime(streak.latest)),
        }
        for task, streak in decision.streaks.items()
        if streak and streak != decision.stored_streaks.get(task)
    ]
    if rows:
        session.upsert("maintenance_deferral", "task_name", rows, list(rows[0])[1:])


def _save_job_states(session: Session, decision: Decision) -> None:
    session.delete("maintenance_jobstate", "task", decision.cleared_tasks)
    cleared = [job_state_id(*key) for key, kept in decision.job_states.items() if kept is None]
    session.delete("maintenance_jobstate", "id", cleared)
    if rows := [
        job_state_row(job_state) for job_state in decision.job_states.values() if job_state
    ]:
        session.upsert("maintenance_jobstate", "id", rows, list(rows[0])[1:])


def _save_history(session: Session, decision: Decision) -> None:
    runs = [
        {
            "task": call.task,
            "lease": lease,
            "is_first": position == 0,
            "call_id": call.id,
            "task_id": call.task_id,
            "twin": call.twin,
            "token": call.token,
            "fence": call.turn,
            "waiting_since": call.waiting_since,
            "started_at": call.started_at,
            "ended_at": ended_at,
            "result": str(result),
            "error": storable(error),
            "host": call.host,
            "pid": call.pid,
        }
        for call, result, ended_at, error in decision.runs
        for position, lease in enumerate(call.leases or ("",))
    ]
    session.insert("maintenance_run", runs)
    streaks = [
        {
            "task": streak.task,
            "lease_set": column_value(streak.lease_set),
            "opened_at": streak.opened_at,
            "ended_at": decision.now,
            "how": str(how),
            "count": streak.count,
            "max_wait": streak.max_wait,
            "longest_wait": streak.longest_wait,
            "costs": column_value(streak.costs),
        }
        for streak, how in decision.ended_streaks
    ]
    session.insert("maintenance_paststreak", streaks)
