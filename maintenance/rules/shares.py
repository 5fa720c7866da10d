"""How a task's jobs share its turns: the one that has held least lately goes next.

This is start-time fair queuing. Each call that may compete has a `share`, and the lowest goes
first. A job's next call gets its last one's share plus the seconds that one held. A lease's
baseline is the share last granted to such a call. A job that was idle starts from there, as a
newcomer.
"""

from .calls import Call
from .decision import Decision
from .records import Baseline, Shares

#: Puts a newcomer ahead of a job whose share equals the baseline.
_HEAD_START = 1e-6
_LEAST_CHARGE = 1e-3
#: Leases with a baseline, and idle jobs: one that sends call after call is no newcomer each time.
_MOST_REMEMBERED = 32


def enter(decision: Decision, call: Call) -> None:
    """Give a share to a call that has become its job's next."""
    call.share, call.newcomer = -_HEAD_START, True
    if streak := decision.streaks.get(call.task):
        shares, debts = streak.shares, dict(streak.shares.debts)
        debt = debts.pop(_key(call), None)
        call.newcomer = debt is None
        call.share = sum(_baseline(shares, call)) - _HEAD_START if debt is None else debt
        streak.shares = shares._replace(debts=debts)


def note_grant(decision: Decision, call: Call) -> None:
    if call.share is None:
        return
    if not call.newcomer and (streak := decision.streaks.get(call.task)):
        shares = streak.shares
        # A job that was held back, as by a pause, has earned no credit meanwhile.
        call.share = max(call.share, _baseline(shares, call).share)
        baselines = _with_baseline(decision, shares, call, Baseline(call.share))
        passed = min(baselines.values()).share
        debts = {j: debt for j, debt in shares.debts.items() if debt > passed}
        streak.shares = Shares(baselines, debts)
    # Its job's next call does not wait for the end of a run that takes no slot. So starts count.
    if not call.plain_leases:
        _charge(decision, call, 0)


def note_end(decision: Decision, call: Call, seconds: float) -> None:
    if call.plain_leases:
        _charge(decision, call, seconds)
    elif _keeps_out_own_task(decision, call):
        # Charged as a newcomer's run, so that later newcomers start further back as well.
        call.newcomer = True
        _charge(decision, call, seconds)


def _keeps_out_own_task(decision: Decision, call: Call) -> bool:
    others = (other for lease in call.leases for other in decision.calls.claiming(lease))
    return any(other.task == call.task and other.excludes(call) for other in others)


def _charge(decision: Decision, call: Call, seconds: float) -> None:
    """Count a run against its job. With no streak nobody waits, and there is nothing to share."""
    share, newcomer, call.share, call.newcomer = call.share, call.newcomer, None, False
    if streak := decision.streaks.get(call.task):
        shares, seconds = streak.shares, max(seconds, _LEAST_CHARGE)
        baseline, baselines = _baseline(shares, call), shares.baselines
        if newcomer:
            crept = Baseline(baseline.share, baseline.creep + seconds)
            baselines = _with_baseline(decision, shares, call, crept)
        # Above the baseline are only newcomers' shares, and those from an earlier streak.
        start = baseline.share if share is None else min(share, baseline.share)
        largest = sorted(shares.debts.items(), key=lambda debt: -debt[1])[:_MOST_REMEMBERED]
        streak.shares = Shares(baselines, {**dict(largest), _key(call): start + seconds})


def _baseline(shares: Shares, call: Call) -> Baseline:
    own = (shares.baselines[lease] for lease in call.leases if lease in shares.baselines)
    return max(own, default=shares.baselines.get("", Baseline()))


def _with_baseline(
    decision: Decision, shares: Shares, call: Call, baseline: Baseline
) -> dict[str, Baseline]:
    """A lease that jobs compete for has its own baseline, which work elsewhere cannot drive on."""
    own = [
        lease
        for lease in call.leases
        if lease in shares.baselines
        or any(c.task == call.task and c.job != call.job for c in decision.calls.claiming(lease))
    ]
    latest = shares.baselines.get("", baseline)
    others = [entry for entry in shares.baselines.items() if entry[0] not in own]
    baselines = dict(others[-_MOST_REMEMBERED:]) | dict.fromkeys(own, baseline)
    return baselines | {"": baseline if baseline.share >= latest.share else latest}


def _key(call: Call) -> str:
    return call.job.id[:12]
