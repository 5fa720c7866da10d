"""No lease has more holders than it admits or more starts than its rate, and fences only grow."""

from collections import defaultdict

from tests.chaos.workload import LEASE_TTL, RATES, slots_of


def slots(evidence, verdict):
    overlapping_since = {}
    for lease, runs in _runs_by_lease(evidence).items():
        at_work = []
        for run in runs:
            now = run.started_at
            at_work = [other for other in (*at_work, run) if other.stopped_at > now]
            if _admits(lease, at_work):
                continue
            expired = [other for other in at_work if _had_expired(evidence, other, now)]
            if not _admits(lease, [other for other in at_work if other not in expired]):
                verdict.violation("slots", f"{lease} at {now}: {[r.attempt for r in at_work]}")
            for other in expired:
                overlapping_since[other] = min(now, overlapping_since.get(other, now))

    for run, since in overlapping_since.items():
        thaws = [end for began, end in evidence.silences(run.pid) if began < since < end]
        able_since = min(max([since, *thaws]), run.stopped_at)
        verdict.outlived.append((run.stopped_at - since, run.stopped_at - able_since))


def _admits(lease, runs):
    plain = sum(lease not in run.shared for run in runs)
    return plain == 0 or plain == len(runs) <= slots_of(lease)


def rates(evidence, verdict):
    """By the database's record, as a fault can hold up a body after its lease has been taken."""
    for lease, per_second in RATES.items():
        holds = filter(None, map(evidence.hold_of, _runs_by_lease(evidence)[lease]))
        starts = sorted(hold.started_at for hold in holds)
        for first, one_too_many in zip(starts, starts[per_second:], strict=False):
            if one_too_many < first + 1:
                verdict.violation("rates", f"{lease} was taken too often from {first}")


def windows(evidence, verdict):
    for hold in evidence.holds:
        if hold.task == "nightly" and hold.started_at // 60 % 2:
            verdict.violation("windows", f"{hold} started outside its window")


def _had_expired(evidence, run, now):
    """The database's word is not enough: a whole TTL must have passed, with a fault in it."""
    hold = evidence.hold_of(run)
    if not (hold and hold.result == "lost" and run.arrived_at + LEASE_TTL <= hold.ended_at <= now):
        return False
    silent_since = hold.ended_at - LEASE_TTL
    return any(
        began < hold.ended_at and end > silent_since for began, end in evidence.silences(run.pid)
    )


def fences(evidence, verdict):
    for lease, runs in _runs_by_lease(evidence).items():
        if len({run.fence for run in runs}) < len(runs):
            verdict.violation("fences", f"{lease} gave out a fence twice")
        # A hold is taken between its message's arrival and its body's start. Only when those spans
        # are apart does the witness know which of two holds came first.
        earlier, highest = iter(runs), 0
        started = next(earlier)
        for run in sorted(runs, key=lambda run: run.arrived_at):
            while started.started_at < run.arrived_at:
                highest, started = max(highest, started.fence), next(earlier)
            if run.fence <= highest:
                verdict.violation("fences", f"{lease}: {run.fence} after {highest}, {run.attempt}")


def _runs_by_lease(evidence):
    by_lease = defaultdict(list)
    for run in evidence.runs:
        for lease in run.leases:
            by_lease[lease].append(run)
    return by_lease
