"""Keeps a decision's cost constant when very many tasks wait for one lease.

Only the front of such a queue is listed under the lease. A call further back is `Distant`: it
keeps its place, but is read only as it nears the front, or with another call of its own task.
"""

from collections.abc import Mapping
from math import inf

from .calls import Call, Distant, Kind, crowd_key
from .decision import Decision
from .queue import rank
from .records import Block, Reason

#: Waiting calls that stay listed under a lease, beyond one for each slot.
FRONT = 20
_IN_LINE = (Reason.LEASE_HELD, Reason.QUEUED_BEHIND)

Verdicts = Mapping[str, Block | None]


def read_own(decision: Decision, call: Call) -> None:
    """Read all that a call's leases list, and the distant calls of its task."""
    decision.calls.load(call.leases)
    for lease in call.leases:
        if _horizon(decision, lease) < inf:
            decision.calls.adopt(decision.source.backlogged_heads(crowd_key(lease, call.task)))


def read_further(decision: Decision, verdicts: Verdicts) -> bool:
    """Read on where too few calls are known to be ahead of all the unread ones. True if it did."""
    for lease in decision.calls.listed_ready:
        if (horizon := _horizon(decision, lease)) < inf:
            ahead = sum(call.deadline < horizon for call in _in_line(decision, lease, verdicts))
            if ahead < FRONT + decision.slots(lease):
                limit = 4 * decision.horizons.get(lease, (1, 0))[0]
                found = decision.source.backlog(crowd_key(lease), limit)
                last = found[-1].distant if len(found) == limit else None
                decision.horizons[lease] = limit, last.position if last else inf
                decision.calls.adopt(found)
                return True
    return False


def set_apart(decision: Decision, verdicts: Verdicts) -> None:
    """Say which of the calls that were read are distant from now on."""
    for call in decision.calls.all():
        if call.id in verdicts:
            call.distant = None
    if len(verdicts) > FRONT:
        for lease in decision.calls.listed_ready:
            for call in _in_line(decision, lease, verdicts)[FRONT + decision.slots(lease) :]:
                call.distant = Distant(crowd_key(lease), call.deadline, crowd_key(lease, call.task))


def _horizon(decision: Decision, lease: str) -> float:
    """No call that has yet to be read has an earlier deadline than this."""
    # A queue has distant calls only if its front is full.
    if decision.calls.listed_ready.get(lease, 0) < FRONT:
        return inf
    return decision.horizons.get(lease, (0, -inf))[1]


def _in_line(decision: Decision, lease: str, verdicts: Verdicts) -> list[Call]:
    """The calls that wait for nothing but this lease, in order. All behind one of them wait too."""
    return sorted(
        (
            call
            for call in decision.calls.all()
            if (block := verdicts.get(call.id))
            and block.reason in _IN_LINE
            and call.lease_set == (lease,)
            and call.kind != Kind.INLINE
        ),
        key=rank,
    )
