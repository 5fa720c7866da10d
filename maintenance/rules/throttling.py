"""Keeps calls within their leases' rates.

The starts that a rate still allows go to the waiting calls in queue order. A call that gets none
is `Throttled`, and reserves no slot. One with several rates takes them slowest first and keeps
what it has, or two busy rates could pass it back and forth for ever.
"""

from collections.abc import Mapping
from itertools import takewhile

from . import backlog
from .calls import Call
from .decision import Decision
from .queue import hindrance, rank
from .rates import Rate
from .records import Block
from .stages import QUEUEING, Ready, Stage, Throttled


def note_start(decision: Decision, call: Call) -> None:
    for lease, rate in _rates_of(decision, call).items():
        log = decision.start_log(lease).with_start(rate, decision.now)
        decision.changes.start_logs[lease] = log


def apply_rates(decision: Decision, verdicts: Mapping[str, Block | None]) -> bool:
    """Throttle the calls that get no start, and release those that do. True if any moved."""
    calls = decision.calls
    concerned = [
        (call, rates)
        for call in calls.all()
        if call.stage in QUEUEING
        and ((rates := _rates_of(decision, call)) or call.stage == Stage.THROTTLED)
    ]
    allowance, released, moved = _Allowance(decision), [], False
    for call, rates in sorted(concerned, key=lambda pair: rank(pair[0])):
        held = call.stage == Stage.READY and bool(verdicts.get(call.id))
        hindered = hindrance(call, decision.pauses, decision.now)
        if state := None if hindered else allowance.take(call, rates, waits_for_slot=held):
            if isinstance(call.state, Throttled) and call.claimed == state.rated_leases:
                call.enter(state)
            else:
                calls.move(call, state)
                moved = True
        elif call.stage == Stage.THROTTLED and calls.are_loaded(call.claimed):
            released.append(call)
    for call in released:
        if call.stage == Stage.THROTTLED:  # filing another may have backlogged it
            calls.move(call, Ready(*call.place))
            backlog.file(decision, call)
    return moved or bool(released)


class _Allowance:
    """What is left of each rate, as calls take from it in queue order."""

    def __init__(self, decision: Decision) -> None:
        self._decision = decision
        self._left: dict[str, int] = {}
        self._kept_idle: set[str] = set()

    def take(self, call: Call, rates: dict[str, Rate], *, waits_for_slot: bool) -> Throttled | None:
        decision, taken, state = self._decision, [], None
        for lease, rate in rates.items():
            if lease not in call.claimed or not decision.calls.are_loaded([lease]):
                continue
            # One start is kept for such calls, so each gets its turn. More would idle the rate.
            if waits_for_slot and lease in self._kept_idle:
                continue
            taken.append(lease)
            if (left := self._left_of(lease, rate)) <= 0:
                until = decision.start_log(lease).freed_at(1 - left, rate, decision.now)
                state = _throttled(call, rates, lease, until, decision.now)
                break
        for lease in taken:
            if not state or lease in state.rated_leases:
                self._left[lease] -= 1
        if waits_for_slot and not state:
            self._kept_idle.update(rates)
        return state

    def _left_of(self, lease: str, rate: Rate) -> int:
        if lease not in self._left:
            decision = self._decision
            granted = sum(call.stage == Stage.GRANTED for call in decision.calls.claiming(lease))
            used = decision.start_log(lease).used(rate, decision.now)
            self._left[lease] = rate.starts - used - granted
        return self._left[lease]


def _throttled(
    call: Call, rates: dict[str, Rate], lease: str, until: float, now: float
) -> Throttled:
    """A slower rate stays in use until near `until`: one period to come back, one for delays."""
    keep_from = {x: until - 2 * rates[x].seconds for x in takewhile(lease.__ne__, rates)}
    kept = (x for x, moment in keep_from.items() if moment <= now)
    later = (moment for moment in keep_from.values() if moment > now)
    return Throttled(*call.place, (*kept, lease), min(later, default=until))


def _rates_of(decision: Decision, call: Call) -> dict[str, Rate]:
    """Slowest first."""
    rates = [(lease, rate) for lease in call.leases if (rate := decision.rates(lease))]
    return dict(sorted(rates, key=lambda pair: -pair[1].gap)) if rates else {}
