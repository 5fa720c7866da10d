"""The decisions that no call is there to make: timers, dead processes, revokes and deploys."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from maintenance.celery import apps as celery_apps
from maintenance.rules import endings, streaks
from maintenance.rules.calls import Call, Kind
from maintenance.rules.decision import Decision
from maintenance.rules.options import options_text
from maintenance.rules.records import StreakEnd, reached
from maintenance.rules.spec import Spec
from maintenance.rules.stages import Granted, Stage

from . import database
from .batching import batches
from .rows import UNSTARTED_STAGES, WAITING_STAGES
from .session import Session, marks
from .transactions import Transaction, decide

#: Calls per decision, so that none keeps the locks for long.
BATCH = 100
#: Decisions in one pass, so that a flood of timers cannot keep a sweeper from its other duties.
_BATCHES_PER_PASS = 200


class Due(NamedTuple):
    call_ids: list[str]
    steps: dict[str, bool]  # every periodic step that has a row, and whether it is due
    next_in: float  # seconds until the earliest call's timer
    served: bool = False  # this pass was the first to find some timer run out


def sweep_calls() -> Due:
    """Expire, lapse, grant and wake. Returns what was due at the last look."""
    due, served = _find_due(), False

    def serve(decision: Decision, calls: list[Call]) -> None:
        nonlocal served
        served = served or any(reached(call.due_at, decision.now) for call in calls)
        _visit(decision, calls)

    for _ in range(_BATCHES_PER_PASS):
        if not due.call_ids:
            break
        in_batches(due.call_ids, serve)
        due = _find_due()
    return due._replace(served=served)


def in_batches(call_ids: Sequence[str], event: Callable[[Decision, list[Call]], object]) -> None:
    """Apply `event` to those of the calls that still exist, in as many decisions as it takes."""

    def apply(batch: Sequence[str]) -> None:
        decide(lambda tx: event(tx.decision, tx.decision.calls.among(batch)))

    for batch in batches(call_ids, BATCH):
        apply(batch)


def ids_where(condition: str, *params: object) -> list[str]:
    sql = f"SELECT id FROM maintenance_call WHERE {condition}"
    return [call_id for (call_id,) in database.main.select(sql, *params)]


def cancel(call_ids: Sequence[str], how: StreakEnd) -> None:
    in_batches(call_ids, lambda decision, calls: endings.cancel(decision, calls, how))


def cancel_revoked(task_ids: Collection[str]) -> None:
    """Cancel the parked calls that have one of these Celery ids."""
    for batch in batches(list(task_ids), 5000):
        parked = f"task_id IN ({marks(batch)}) AND stage IN ({UNSTARTED_STAGES})"
        cancel(ids_where(parked, *batch), StreakEnd.REVOKED)


def lapse_early(delays: Mapping[str, float]) -> None:
    """End the grants that would run out in any case, as their wakes are so many seconds away."""

    def event(decision: Decision, calls: list[Call]) -> None:
        for call in calls:
            due = decision.now + delays[call.id]
            if isinstance(call.state, Granted) and call.state.granted_until < due:
                call.amend(granted_until=decision.now)
                decision.calls.touch(call)

    in_batches(list(delays), event)


def end_dead_holds(worker: str, pids: Collection[int]) -> None:
    """End the holds of this worker's pool processes that are known to be dead."""

    def event(tx: Transaction) -> None:
        # The first condition is for the index, which spares reading the backlogs.
        held = tx.reader.where(
            f"c.backlog IS NULL AND c.stage = '{Stage.RUNNING}' "
            f"AND c.worker = %s AND c.pid IN ({marks(pids)})",
            *(worker, *pids),
        )
        for call in tx.decision.calls.adopt(held):
            endings.lose(tx.decision, call, "process died")

    decide(event)


def apply_deploy(specs: Iterable[Spec]) -> None:
    """Give parked calls this process's options, and look at every queue with its settings."""
    current = {spec.name: options_text(spec.options) for spec in specs}
    parked = f"stage IN ({UNSTARTED_STAGES}) AND kind <> '{Kind.INLINE}'"
    sql = f"SELECT DISTINCT task, options FROM maintenance_call WHERE {parked}"
    stored = database.main.select(sql)
    outdated = {task for task, options in stored if current.get(task, options) != options}

    def event(tx: Transaction) -> None:
        for task in outdated:
            sql = f"UPDATE maintenance_call SET options = %s WHERE task = %s AND {parked}"
            tx.session.write(sql, current[task], task)

    if outdated:
        decide(event)
    _visit_queues()  # here and now: a worker of the previous deploy would use the old settings


def recount_streaks() -> None:
    """Backlogs are found through their streak's count, and a project may delete a `Deferral`."""
    miscounted = (
        "SELECT w.id, w.calls, w.since FROM (SELECT task, MIN(id) AS id, "
        "COUNT(*) - COUNT(started_at) AS calls, "  # less those that are presumed to have started
        f"MIN(deferred_since) AS since FROM maintenance_call WHERE stage IN ({WAITING_STAGES}) "
        "AND deferred_since IS NOT NULL GROUP BY task) w LEFT JOIN maintenance_deferral d "
        "ON d.task_name = w.task WHERE w.calls <> COALESCE(d.waiting, -1)"
    )

    def event(tx: Transaction) -> None:
        for call_id, calls, since in tx.session.select(miscounted):
            (one,) = tx.reader.calls([call_id])
            streaks.recount(tx.decision, one, calls, since)

    if database.main.select(miscounted):
        decide(event)
        _visit_queues()


def _visit_queues() -> None:
    one_of_each = "SELECT MIN(id) FROM maintenance_call WHERE backlog IS NOT NULL GROUP BY backlog"
    queueing = f"stage IN ('{Stage.READY}', '{Stage.THROTTLED}')"
    in_batches(ids_where(f"{queueing} OR id IN ({one_of_each})"), _visit)


def win_step(name: str, every: float) -> bool:
    """True for just one of the sweepers that find the periodic step due."""

    def work(session: Session) -> bool:
        session.upsert("maintenance_periodicstep", "name", [{"name": name, "due_at": 0}], ())
        clock = session.dialect.clock
        sql = f"UPDATE maintenance_periodicstep SET due_at = {clock} + %s"
        return session.changed(f"{sql} WHERE name = %s AND due_at <= {clock}", every, name) > 0

    return database.main.run(work)


def look_for_restore() -> None:
    """Every decision looks first, so an empty one does it for a site where nothing happens."""
    decide(lambda _: None)


def _visit(decision: Decision, calls: list[Call]) -> None:
    for call in calls:
        decision.calls.touch(call)


def _find_due() -> Due:
    """An idle sweeper's only statement."""
    apps = celery_apps.names()

    def read(session: Session) -> Due:
        now = f"(SELECT {session.dialect.clock})"
        ours = f"app IN ({marks(apps)})" if apps else "1 = 0"
        rows = session.select(
            "SELECT 'call', id, 0 FROM (SELECT id FROM maintenance_call "
            f"WHERE due_at <= {now} ORDER BY due_at LIMIT {BATCH}) timers "
            "UNION SELECT 'call', id, 0 FROM (SELECT id FROM maintenance_call "
            f"WHERE wake_at <= {now} AND {ours} ORDER BY wake_at LIMIT {BATCH}) outbox "
            f"UNION SELECT 'step', name, due_at - {now} FROM maintenance_periodicstep "
            f"UNION SELECT 'next', '', MIN(due_at) - {now} FROM maintenance_call",
            *apps,
        )
        return Due(
            [name for kind, name, _ in rows if kind == "call"],
            {name: wait <= 0 for kind, name, wait in rows if kind == "step"},
            next((wait for kind, _, wait in rows if kind == "next" and wait is not None), inf),
        )

    return database.main.run(read)
