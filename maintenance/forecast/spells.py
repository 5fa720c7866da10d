"""The ticks to come, and the spells of work that they have led to.

A spell lasts from one time when nothing holds or waits to the next. The rules then remember
nothing, so the same ticks at the same distances lead to the same turns. Most schedules repeat, and
copying a spell costs a small part of deciding it again.
"""

from collections import defaultdict, deque
from heapq import merge
from itertools import repeat
from math import inf
from typing import NamedTuple

from maintenance.rules.calls import Call
from maintenance.rules.window import window_from

from .scenario import Scenario, Series

#: Of the spells that begin with one series' tick, so that a search stays short.
_REMEMBERED = 8
_SAME_MOMENT = 1e-4


class Turn(NamedTuple):
    """One hold, and the wait before it."""

    call: Call
    waiting_since: float | None
    start: float
    end: float
    started: bool = True  # if not, `start` and `end` are where its wait was last seen


class _Spell(NamedTuple):
    began_at: float
    length: float
    ticks: list[tuple[float, int]]  # each one's moment, and the number of its series
    turns: list[Turn]


class Spells:
    def __init__(self, scenario: Scenario, turns: list[Turn]) -> None:
        """`turns` is the simulation's own list. Copies are added to it."""
        self._scenario, self._turns = scenario, turns
        self._source = merge(
            *(zip(s.moments(scenario.end), repeat(n)) for n, s in enumerate(scenario.series))
        )
        self._ticks: list[tuple[float, int]] = []
        self._taken = 0
        options = [series.tick.options for series in scenario.series]
        self._windows = [w for w in map(window_from, {o.window for o in options}) if w]
        #: For this long after a run, the rules still take it into account.
        periods = (rate.seconds for rate in map(scenario.rates, scenario.leases()) if rate)
        self._lookback = max([0, *periods, *(o.min_interval or 0 for o in options)])
        self._last_pause_end = max((pause.ends_at for pause in scenario.pauses), default=-inf)
        self._known = defaultdict[object, deque[_Spell]](lambda: deque(maxlen=_REMEMBERED))
        #: Of the spell being played: its key, and where its ticks and its turns begin.
        self._current: tuple[object, int, int] | None = None
        self.rested_at = scenario.now

    def next_tick_at(self) -> float:
        return self._tick(self._taken)[0]

    def take_tick(self) -> Series:
        self._taken += 1
        return self._scenario.series[self._tick(self._taken - 1)[1]]

    def at_rest(self, now: float) -> int:
        """Nothing holds or waits. Copy the next spell if it is known, and say how large it was."""
        moment, number = self._tick(self._taken)
        if moment == inf or moment < max(now + self._lookback, self._last_pause_end):
            return 0
        self._remember(now)
        key = number, *(window.is_open(moment) for window in self._windows)
        for spell in self._known[key]:
            if self._repeats(spell, moment):
                shift = moment - spell.began_at
                self._turns += [
                    Turn(call, since and since + shift, start + shift, end + shift, started)
                    for call, since, start, end, started in spell.turns
                ]
                self._taken += len(spell.ticks)
                self.rested_at = moment + spell.length
                return len(spell.ticks) + len(spell.turns) - 1
        self._current = key, self._taken, len(self._turns)
        return 0

    def _remember(self, now: float) -> None:
        if self._current:
            (key, first_tick, first_turn), self._current = self._current, None
            ticks = self._ticks[first_tick : self._taken]
            if ticks and self._is_steady(began_at := ticks[0][0], now):
                spell = _Spell(began_at, now - began_at, ticks, self._turns[first_turn:])
                self._known[key].appendleft(spell)

    def _repeats(self, spell: _Spell, moment: float) -> bool:
        shift, end = moment - spell.began_at, moment + spell.length
        for position, (then, number) in enumerate(spell.ticks, self._taken):
            coming_at, coming = self._tick(position)
            if coming != number or abs(coming_at - then - shift) > _SAME_MOMENT:
                return False
        following_at = self._tick(self._taken + len(spell.ticks))[0]
        return following_at >= end + self._lookback and self._is_steady(moment, end)

    def _is_steady(self, start: float, end: float) -> bool:
        """Whether no window changes in between, and the forecast goes on beyond."""
        return end < self._scenario.end and all(w.next_change(start) > end for w in self._windows)

    def _tick(self, position: int) -> tuple[float, int]:
        while len(self._ticks) <= position:
            self._ticks.append(next(self._source, (inf, 0)))
        return self._ticks[position]
