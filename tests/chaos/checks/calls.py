"""Every call is accounted for, none ran twice, and the record agrees with what the bodies did."""

from tests.chaos.evidence import Attempt, grouped
from tests.chaos.workload import ACKS_LATE, TICKS, WATCHED

#: What history must say of a body that ended so, unless the hold was lost first.
_RESULTS = {
    "returned": "succeeded",
    "Retry": "retried",
    "StepAside": "yielded",
    "Defer": "deferred",
    "LeaseLost": "lost",
    "SystemExit": "lost",
    "": "lost",
}
_TO_BE_CONTINUED = ("StepAside", "Defer")


def history(evidence, verdict):
    witnessed = set()
    for run in evidence.runs:
        hold = evidence.hold_of(run)
        witnessed.add(hold)
        if not hold or hold.result not in (_RESULTS.get(run.how, "failed"), "lost"):
            verdict.violation("history", f"{run.attempt} ended by {run.how!r}, recorded as {hold}")
    for hold in evidence.holds:
        if hold.result != "lost" and hold not in witnessed:
            verdict.violation("history", f"no body ran for {hold}")
        if hold.result == "lost" and not _struck(evidence, hold):
            verdict.violation("history", f"no fault explains {hold}")

    returned = {run.attempt.id for run in evidence.runs if run.how == "returned"}
    returned |= {run.attempt.id for run in evidence.watched_visits if run.how == "returned"}
    for task_id, (state, _) in evidence.results.items():
        if state == "SUCCESS" and task_id not in returned:
            verdict.violation("history", f"{task_id} is SUCCESS, but its body never returned")


def _struck(evidence, hold):
    visits = [visit for visit in evidence.visits_of[hold.attempt] if visit.pid == hold.pid]
    # A message bounces with a hold behind it if the reply to its commit was lost.
    return any(v.killed_at or v.bounced or v.how == "SystemExit" for v in visits) or any(
        began < hold.ended_at and end > hold.started_at
        for began, end in evidence.silences(hold.pid)
    )


def watching(evidence, verdict):
    """Only a stopped process keeps a watched call from its end, and its record invents nothing."""
    for visit in evidence.watched_visits:
        if visit.left_at and visit.how not in ("returned", "SystemExit"):
            verdict.violation("watching", f"{visit.attempt} left by {visit.how!r}, {visit.state}")
    returned = {visit.attempt.id for visit in evidence.watched_visits if visit.how == "returned"}
    recorded = {task_id for task_id, result in evidence.watched_results if result == "succeeded"}
    for task_id in recorded - returned:
        verdict.violation("watching", f"{task_id} is on record, but its body never returned")
    verdict.watched = len(returned), len(recorded)


def repeats(evidence, verdict):
    for attempt, runs in _runs_in_order(evidence).items():
        for earlier in runs[:-1]:
            hold = evidence.hold_of(earlier)
            lost = hold and hold.result == "lost"
            if earlier.how in _TO_BE_CONTINUED or (lost and _celery_asked_again(evidence, attempt)):
                continue
            verdict.violation("once", f"{attempt} ran again after {earlier.how!r}, {hold}")


def revivals(evidence, verdict):
    for hold in evidence.holds:
        if any(drop.at < hold.started_at for drop in evidence.drops_of[hold.attempt]):
            if hold.task in TICKS:
                verdict.revived_ticks += 1
            else:
                verdict.violation("once", f"{hold} ran after it had been dropped")


def _celery_asked_again(evidence, attempt):
    visits = evidence.visits_of[attempt]
    return (
        visits[0].task in ACKS_LATE
        or any(visit.redelivered for visit in visits)
        or sum(not visit.resent for visit in visits) > 1
    )


def cursors(evidence, verdict):
    for attempt, runs in _runs_in_order(evidence).items():
        done = 0
        for run in runs:
            # After a lost hold, the units since the last stored checkpoint may be repeated.
            exact = done is not None
            if run.units and exact and run.units[0] != done:
                verdict.violation("cursors", f"{attempt} went on at {run.units[0]}, not {done}")
            hold = evidence.hold_of(run)
            if not hold or hold.result == "lost":
                done = None
            elif run.units:
                done = run.units[-1] + 1


def _runs_in_order(evidence):
    return grouped(sorted(evidence.runs, key=lambda run: run.fence), lambda run: run.attempt)


def fates(evidence, verdict):
    sent = {entry["id"]: entry for entry in evidence.events["sent"] if entry["task"] != WATCHED}
    tasks = {Attempt(task_id, 0): entry["task"] for task_id, entry in sent.items()}
    for visit in evidence.visits:
        tasks[visit.attempt] = visit.task
        if visit.how == "Retry":
            tasks[Attempt(visit.attempt.id, visit.attempt.retries + 1)] = visit.task
    parked_at = {parking.attempt: parking.at for parking in evidence.parkings}

    for attempt, task in tasks.items():
        revoked = sent.get(attempt.id, {}).get("revoke")
        droppable = task in TICKS or task == "perishable" or revoked
        if fate := _fate(evidence, attempt, parked_at.get(attempt), droppable):
            verdict.fates["parked" if attempt in parked_at else "never parked", fate] += 1
        else:
            state = evidence.state(attempt.id)
            verdict.violation("no lost call", f"{task} {attempt} vanished, in state {state}")


def _fate(evidence, attempt, parked_at, droppable):
    visits, holds = evidence.visits_of[attempt], evidence.holds_of[attempt]
    if holds and holds[-1].started_at > (parked_at or 0):
        return _fate_of_hold(holds[-1], visits)
    state, error = evidence.state(attempt.id)
    if droppable and state == "REVOKED":
        return "REVOKED: expired, revoked, or a tick that was not needed"
    if droppable and (state, error) == ("FAILURE", "WorkerLostError"):
        return "dropped after Celery had stored WorkerLostError for it"
    return None if parked_at else _fate_in_transit(evidence, attempt, visits)


def _fate_in_transit(evidence, attempt, visits):
    """The call never reached the database, so only Celery and the broker had it."""
    killed, bounced = any(v.killed_at for v in visits), any(v.bounced for v in visits)
    if visits and not (killed or bounced):
        return None
    if attempt in evidence.flushed:
        return "lost: its message was in the broker when that was flushed"
    if killed and visits[0].task not in ACKS_LATE:
        return "lost: acknowledged early, and its process was killed before its first commit"
    if evidence.events["killed"]:
        return "lost: Celery had taken its message when a process or the broker was killed"
    return None


def _fate_of_hold(hold, visits):
    if hold.result in ("yielded", "deferred"):
        return None
    if hold.result != "lost":
        return f"ran to its end and {hold.result}"
    if any(visit.fence == hold.fence for visit in visits):
        return "started, was struck by a fault, and is on record as lost"
    return "took its lease, was struck before its first line, and is on record as lost"
