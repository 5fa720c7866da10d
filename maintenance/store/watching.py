"""Writes watched runs, on a connection that no guarded call waits for."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from maintenance.rules import watching
from maintenance.rules.arrivals import Arrival
from maintenance.rules.endings import Ending
from maintenance.rules.records import Result
from maintenance.rules.spec import Spec

from . import database, holds, registry, schedule_rows
from .reading import calls_query, job_state_query
from .transactions import Hint, Transaction, decide


class Sighting(NamedTuple):
    """What a process knows of a watched run. Its times are `time.monotonic()`."""

    spec: Spec
    arrival: Arrival
    schedules: Sequence[str]  # those that it is a tick of
    started_at: float
    ending: Ending | None = None
    ended_at: float = 0


def record(seen: Sighting) -> None:
    """Store whatever of the run's start and end is not stored yet."""
    own = seen.arrival.call

    def event(tx: Transaction) -> None:
        decision = tx.decision
        offset = decision.now - time.monotonic()
        call = decision.calls.get(own.id)
        if call is None:
            # The reply to a commit may have been lost. A run taken for lost gets its true end.
            if seen.ending and (earlier := tx.reader.results(own.id)):
                if any(run.result != Result.LOST for run in earlier):
                    return
                tx.session.delete("maintenance_run", "call_id", [own.id])
            call = watching.start(decision, seen.arrival, seen.started_at + offset)
            registry.note_run(tx.session, seen.spec, decision.now, succeeded=False)
            for name in seen.schedules:
                tick = replace(call, origin=call.origin._replace(schedule=name))
                schedule_rows.note_tick(tx.session, tick, decision.now)
        ended_at = max(call.hold.started_at, seen.ended_at + offset)
        if seen.ending and not watching.end_if_overtaken(decision, call, seen.ending, ended_at):
            holds.end_run(tx, call, seen.ending._replace(ended_at=ended_at), seen.spec)

    expected = [calls_query([own.id]), job_state_query(seen.arrival.possible_job or own.job.id)]
    decide(event, Hint(own, alone=True, expected=expected), on=database.watching)


def tasks_on_record() -> frozenset[str]:
    """The tasks that have a schedule, or have been seen to tick."""
    sql = f"SELECT name FROM maintenance_task UNION SELECT task FROM {schedule_rows.TABLE}"
    return frozenset(name for (name,) in database.watching.run(lambda s: s.select(sql)))
