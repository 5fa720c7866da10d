"""How a task's jobs share its turns: the one that has held least lately goes next.

This is start-time fair queuing. Each call that may compete has a `share`, and the lowest goes
first. A job's next call gets its last one's share plus the seconds that one held. The task's
`clock` is the share last granted to such a call. A job that was idle starts from there, as a
newcomer.
"""

from .calls import Call
from .decision import Decision
from .records import Shares

#: Puts a newcomer ahead of a job whose share equals the clock.
_HEAD_START = 1e-6
_LEAST_CHARGE = 1e-3
#: Idle jobs that are remembered, so that one which sends call after call is no newcomer each time.
_MOST_DEBTS = 32


def enter(decision: Decision, call: Call) -> None:
    """Give a share to a call that has become its job's next."""
    call.share, call.newcomer = -_HEAD_START, True
    if streak := decision.streaks.get(call.task):
        shares, debts = streak.shares, dict(streak.shares.debts)
        debt = debts.pop(_key(call), None)
        call.newcomer = debt is None
        call.share = shares.clock + shares.creep - _HEAD_START if debt is None else debt
        streak.shares = shares._replace(debts=debts)


def note_grant(decision: Decision, call: Call) -> None:
    if call.share is None or call.newcomer:
        return
    if streak := decision.streaks.get(call.task):
        # A job that was held back, as by a pause, has earned no credit meanwhile.
        call.share = clock = max(call.share, streak.shares.clock)
        debts = {job: debt for job, debt in streak.shares.debts.items() if debt > clock}
        streak.shares = Shares(clock, 0, debts)


def charge(decision: Decision, call: Call, seconds: float) -> None:
    """Count a run against its job. With no streak nobody waits, and there is nothing to share."""
    share, newcomer, call.share, call.newcomer = call.share, call.newcomer, None, False
    if streak := decision.streaks.get(call.task):
        shares, seconds = streak.shares, max(seconds, _LEAST_CHARGE)
        # Above the clock are only newcomers' shares, and those from an earlier streak.
        start = shares.clock if share is None else min(share, shares.clock)
        largest = sorted(shares.debts.items(), key=lambda debt: -debt[1])[:_MOST_DEBTS]
        debts = {**dict(largest), _key(call): start + seconds}
        streak.shares = Shares(shares.clock, shares.creep + seconds * newcomer, debts)


def _key(call: Call) -> str:
    return call.job.id[:12]
