"""Watched runs. They take no lease, and are put on record after the fact, so nothing stops one."""

from dataclasses import replace

from . import job_states
from .arrivals import Arrival, identified, living_twins
from .calls import Call
from .decision import Decision
from .endings import Ending
from .records import Result, Run
from .stages import Running


def start(decision: Decision, arrival: Arrival, started_at: float) -> Call:
    call = identified(decision, arrival)
    # A job's runs are twins, so each start ends those that died with their worker.
    call.arrived_at, call.origin = started_at, call.origin._replace(twin=call.job.id)
    living_twins(decision, call)
    job_states.note_arrival(decision, call)
    held_until = decision.now + call.options.lease_ttl
    decision.calls.move(call, Running(0, *arrival.process, started_at, held_until))
    return call


def end_if_overtaken(decision: Decision, call: Call, ending: Ending, ended_at: float) -> bool:
    """An end that an outage held up goes to history alone, if its job has had a later one."""
    state = decision.job_state(call)
    # The loss on record may be this very run's, which its true end takes back.
    own_loss = state.failure == Result.LOST and decision.source.results(call.id)
    if max(state.succeeded_at or 0, 0 if own_loss else state.failed_at or 0) <= ended_at:
        return False
    if ending.result == Result.FAILED and not state.failed_at:  # announced all the same
        decision.changes.failures.append(replace(state, failed_at=ended_at, failure=ending.error))
    decision.changes.runs.append(Run(call.copy(), ending.result, ended_at, ending.error))
    decision.calls.remove(call)
    return True
