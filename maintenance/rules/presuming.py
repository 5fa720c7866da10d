"""Lets a hand-over do all that its call's start would do to others.

The call is then presumed to have started. When its wake arrives, the start changes that one call,
so it reads no queue and takes only its own leases' locks. That is worth it where a task works off
a backlog. Beside another task's waiter nothing is presumed, so that one is told what it waits for.
"""

from .calls import Call
from .decision import Decision
from .queue import sent_back_by
from .stages import COMPETING, QUEUEING


def take_turn(decision: Decision, call: Call) -> None:
    """The task's other calls for these leases go to the back."""
    for sibling in sent_back_by(call, decision.calls.all()):
        decision.calls.reorder(sibling, decision.now)


def presume_start(decision: Decision, call: Call) -> None:
    """For a call that has just been granted its leases."""
    hand_over = decision.changes.runs and call.has_message and call.id != decision.arriving
    # A shared start lets in more calls, and a rated one is logged.
    plain = not (call.shared or any(map(decision.rates, call.leases)))
    if hand_over and plain and not _has_rival(decision, call):
        take_turn(decision, call)
        call.amend(started_at=decision.now)


def reconsider(decision: Decision) -> None:
    """Presume no start beside a rival, and undo each that has not come about."""
    calls = decision.calls
    for before in calls.read_presumed:
        call = calls.get(before.id)
        if call and call.presumed and _has_rival(decision, call):
            call.amend(started_at=None)
        if not (call and call.turn_at):
            _give_turn_back(decision, before)


def _give_turn_back(decision: Decision, presumed: Call) -> None:
    claims = (call for lease in presumed.leases for call in decision.calls.claiming(lease))
    siblings = [call for call in claims if call.task == presumed.task]
    if max((call.turn_at for call in siblings), default=0) < presumed.turn_at:
        for call in siblings:
            if call.stage in COMPETING and call.place.joined_at == presumed.turn_at:
                decision.calls.reorder(call, presumed.place.joined_at)


def _has_rival(decision: Decision, call: Call) -> bool:
    return any(
        other.task != call.task and other.stage in QUEUEING and other.excludes(call)
        for other in decision.calls.all()
    )
