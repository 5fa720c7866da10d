"""What each ending says about its job, and about no other."""

from dataclasses import replace

from . import jobs
from .calls import Call, Kind
from .decision import Clearing, Decision
from .jobs import JobKind
from .records import JobState


def note_arrival(decision: Decision, call: Call) -> None:
    """A scheduled job always has a state, so that a call sent by hand can be matched to it."""
    if call.kind == Kind.TICK and call.job.kind == JobKind.SCHEDULED:
        known = decision.job_state(call)
        if known.job != call.job or not known.seen_at:
            _store(decision, call, known)


def note_success(decision: Decision, call: Call, ended_at: float, *, fixed_leases: bool) -> None:
    changes, task = decision.changes, call.task
    own_leases = jobs.of_leases(task, call.lease_set).id
    if fixed_leases and call.job.kind == JobKind.LEASES:
        # The task has one such job, so any other is from before its lease was renamed.
        changes.cleared.append(Clearing(task, (JobKind.LEASES, JobKind.FORMAT_1)))
    elif call.job.kind != JobKind.LEASES:
        # Release 0.1 did not tell a lease set's jobs apart, so any success clears its record.
        changes.cleared.append(
            Clearing(task, (JobKind.FORMAT_1,), "" if fixed_leases else own_leases)
        )
    if call.lease_set and (not fixed_leases or call.job.kind != JobKind.LEASES):
        # A call that failed before its lease names were known is filed under no lease set.
        changes.job_states[jobs.of_leases(task, ()).id] = None
    healthy = JobState(job=call.job, task=task, lease_set=call.lease_set)
    kept = call.job.kind == JobKind.SCHEDULED or call.options.stale_after
    _store(decision, call, replace(healthy, succeeded_at=ended_at if kept else None))


def note_turn(
    decision: Decision,
    call: Call,
    ended_at: float,
    *,
    failure: str = "",
    retried: str | None = None,
) -> None:
    """The job has had a turn, though no success. `retried` is the error that it retries after."""
    known = decision.job_state(call)
    state = replace(known, refused_since=None)
    if failure:
        state = replace(state, failed_at=ended_at, failure=failure, retrying_since=None)
        decision.changes.failures.append(replace(state, job=call.job, lease_set=call.lease_set))
    elif retried is not None:
        error = known.failure if known.failed_at else retried
        state = replace(state, retrying_since=known.retrying_since or ended_at, failure=error)
    if state != known:
        _store(decision, call, state)


def note_refusal(decision: Decision, call: Call, since: float) -> float:
    """Returns since when the job has been turned away."""
    known = decision.job_state(call)
    since = min(known.refused_since or since, since)
    _store(decision, call, replace(known, refused_since=since))
    return since


def clear(decision: Decision, state: JobState, failure_only: bool) -> bool:
    """Clear a job's state for an operator. Returns whether there was anything to clear."""
    cleared = replace(state, failed_at=None, failure="", retrying_since=None)
    if not failure_only:
        cleared = replace(cleared, succeeded_at=None, refused_since=None)
    decision.changes.job_states[state.job.id] = _worth_a_row(cleared)
    return cleared != state


def carried_on(state: JobState, former: JobState | None, *, afresh: bool) -> JobState:
    """A job's state after an edit of its schedule, which sent the job `former` until then."""
    if former:
        state = replace(state, succeeded_at=state.succeeded_at or former.succeeded_at)
    if former and former.failed_at and not state.failed_at:
        state = replace(state, failed_at=former.failed_at, failure=former.failure)
    # A long time spent off does not make it stale.
    return replace(state, succeeded_at=None) if afresh else state


def _store(decision: Decision, call: Call, state: JobState) -> None:
    current = replace(state, job=call.job, lease_set=call.lease_set, seen_at=decision.now)
    decision.changes.job_states[call.job.id] = _worth_a_row(current)


def _worth_a_row(state: JobState) -> JobState | None:
    facts = (state.succeeded_at, state.failed_at, state.retrying_since, state.refused_since)
    return state if state.job.kind == JobKind.SCHEDULED or any(facts) else None
