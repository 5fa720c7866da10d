"""Plays a scenario through the rules that decide for real.

It stands in for beat, the workers and the bodies: ticks are punctual, a wake arrives at once, and
every call takes its job's usual time and succeeds.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple, TypeVar

from maintenance.rules.arrivals import Arrival, Delivery, Process, Started, arrive
from maintenance.rules.calls import Call, Kind, Wake
from maintenance.rules.decision import Decision
from maintenance.rules.endings import Ending, end_run
from maintenance.rules.memory import Memory
from maintenance.rules.options import Options
from maintenance.rules.queue import hindrance, successor
from maintenance.rules.rates import StartLog
from maintenance.rules.records import EXPIRED, Block, Reason, Result
from maintenance.rules.settling import decide
from maintenance.rules.stages import WAKING, Dropped, New, Stage
from maintenance.rules.window import window_from

from .scenario import Doubt, Scenario, job_label
from .spells import Spells, Turn

T = TypeVar("T")
#: Effort is counted in calls read, not in seconds, so that a forecast does not depend on the CPU.
_DECISION_EFFORT = 3
_REPEAT_EFFORT = 0.2
_SWEEP_BATCH = 100
_PROCESS = Process("", 0)


class Start(NamedTuple):
    at: float
    doubt: Doubt | None  # why it may be later


class Played(NamedTuple):
    """What became of one part of a scenario."""

    scenario: Scenario
    turns: list[Turn]
    until: float  # short of the scenario's end if the effort ran out
    doubt: Doubt | None  # the earliest
    starts: dict[object, Start]  # by `waiter_key`, for the calls that wait now
    expired: set[str]  # the ids of the calls that expire while they wait

    @property
    def is_sure(self) -> bool:
        return self.until >= self.scenario.end and not self.doubt


class _Run(NamedTuple):
    turn: Turn  # with the end that it has unless it steps aside
    yields_after: float | None


def play(parts: Iterable[Scenario], effort: float, enough: float = inf) -> list[Played]:
    """The parts get equal shares of the effort, and what one leaves goes to the others.

    Past the moment `enough`, a part is played only until all who wait now have started.
    """
    simulations = unfinished = [_Simulation(part, enough) for part in parts]
    while unfinished and effort > 0:
        share = effort / len(unfinished)
        effort -= sum(simulation.advance(share) for simulation in unfinished)
        unfinished = [simulation for simulation in unfinished if not simulation.finished]
    return [simulation.result() for simulation in simulations]


class _Simulation:
    def __init__(self, scenario: Scenario, enough: float) -> None:
        self.scenario, self._enough, self.finished = scenario, enough, False
        self._turns: list[Turn] = []
        self._spells = Spells(scenario, self._turns)
        self._memory = _memory_of(scenario)
        self._numbers, self._effort = count(), 0.0
        self._work_left: dict[str, float] = {}
        self._runs: dict[str, _Run] = {}
        self._starts: dict[object, Start] = {}
        self._expired: set[str] = set()
        self._agenda: list[tuple[float, int, Callable[[_Run], None], _Run]] = []
        #: Ids of the runs that will step aside as soon as they have cause to.
        self._ready_to_yield: dict[str, None] = {}
        self._wakes = deque(call.id for call in scenario.calls if call.stage in WAKING)
        doubts = map(scenario.doubts.get, ["", *scenario.leases()])
        self._first_doubt = min((d for d in doubts if d and d.since < scenario.end), default=None)
        self._parked = Counter(call.job.id for call in scenario.calls if call.in_streak)
        self._waiting_now = {waiter_key(call) for call in scenario.calls if call.in_streak}
        for call in scenario.calls:
            if call.stage == Stage.RUNNING and not call.hold_expired(scenario.now):
                self._begin(self._memory.stored[call.id], None)

    def advance(self, effort: float) -> float:
        """Returns the effort that it took, which may be one step more than it was given."""
        before = self._effort
        while not self.finished and self._effort - before < effort:
            self._step()
        return self._effort - before

    def result(self) -> Played:
        until = self._memory.time
        running = [run.turn._replace(end=min(run.turn.end, until)) for run in self._runs.values()]
        waiting = [
            Turn(call, call.wait.waiting_since, until, until, started=False)
            for call in self._memory.stored.values()
            if call.wait and call.in_streak
        ]
        turns = [*self._turns, *running, *waiting]
        return Played(self.scenario, turns, until, self._first_doubt, self._starts, self._expired)

    def _step(self) -> None:
        memory, spells = self._memory, self._spells
        if self._wakes:
            self._wake(self._wakes.popleft())
            return
        at_rest = not (memory.stored or memory.streak_rows) and memory.time <= self._enough
        if at_rest and (repeated := spells.at_rest(memory.time)):
            self._effort += repeated * _REPEAT_EFFORT
            memory.time = spells.rested_at
            return
        planned, timer = self._agenda[0][0] if self._agenda else inf, memory.next_timer()
        moment = min(planned, timer, spells.next_tick_at())
        memory.time = min(max(memory.time, moment), self.scenario.end)
        if moment >= self.scenario.end or (moment > self._enough and not self._waiting_now):
            self.finished = True
            return
        if moment == planned:
            *_, act, run = heappop(self._agenda)
            if self._runs.get(run.turn.call.id) is run:
                act(run)
        elif moment == timer:
            self._decide(lambda decision: _sweep(decision, memory.due(_SWEEP_BATCH)))
        else:
            series = spells.take_tick()
            tick = series.tick.copy()
            tick.id = f"tick {next(self._numbers)}:0"
            tick.expires_at = series.expires_in and moment + series.expires_in
            self._arrive(tick, Delivery())

    def _decide(self, event: Callable[[Decision], T]) -> T:
        memory, read = self._memory, self._memory.calls_read
        slots, rates = self.scenario.slots, self.scenario.rates
        value, changes, effects = decide(event, memory, slots, lambda _: True, rates)
        memory.commit(changes)
        for call in effects.outbox:
            if call.stage != Stage.DROPPED:
                self._wakes.append(call.id)
                continue
            memory.remove(call.id)
            # An expired tick's wait goes on in the place that it leaves.
            if call.wait and call.state == Dropped(EXPIRED) and call.kind != Kind.TICK:
                now = memory.time
                self._expired.add(call.id)
                self._turns.append(Turn(call, call.wait.waiting_since, now, now, started=False))
        for _, after in changes.calls:
            if after and after.kind == Kind.INLINE and after.stage == Stage.GRANTED:
                self._wakes.append(after.id)  # it gets no wake, but polls
        for call_id in list(self._ready_to_yield):
            self._plan_yield(self._runs[call_id])
        self._effort += _DECISION_EFFORT + memory.calls_read - read
        return value

    def _wake(self, call_id: str) -> None:
        if (parked := self._memory.stored.get(call_id)) and parked.stage in WAKING:
            call = parked.copy()
            call.wake, call.state = Wake(), New()
            self._arrive(call, Delivery(woken_at=self._memory.time))

    def _arrive(self, call: Call, delivery: Delivery) -> None:
        call.options, call.token = _never_expired(call.options), str(next(self._numbers))
        arrival = Arrival(call=call, process=_PROCESS, delivery=delivery)
        verdict = self._decide(lambda decision: arrive(decision, arrival))
        if isinstance(verdict, Started):
            now, wait = self._memory.time, verdict.call.wait
            if wait and (key := waiter_key(verdict.call)) in self._waiting_now:
                self._waiting_now.remove(key)
                self._starts[key] = Start(now, self._doubt_by_now())
            self._begin(verdict.call, wait and wait.waiting_since)

    def _begin(self, call: Call, waiting_since: float | None) -> None:
        now, scenario, job = self._memory.time, self.scenario, call.job.id
        pace = scenario.paces.get(job)
        work = self._work_left.pop(call.id, scenario.work_left.get(call.id, pace and pace.work))
        if work is None:
            # It takes no time here, so whatever follows is the best case.
            self._doubt(f"{job_label(call)} has no history")
        if job in scenario.unread and waiting_since is not None:
            self._parked[job] -= 1
            if self._parked[job] == 0:
                self._doubt(f"{job_label(call)} has too many parked calls")
        yields_after = pace.yields_after if pace and call.kind != Kind.INLINE else None
        run = _Run(Turn(call, waiting_since, now, now + (work or 0)), yields_after)
        self._runs[call.id] = run
        self._plan(run.turn.end, self._finish, run)
        if yields_after is not None:
            # A pause counts at once, and a rival only once the time slice is used.
            self._plan(max(now, _slice_end(call)), self._plan_yield, run)
            if self._memory.pauses():
                self._plan_yield(run)
        window = window_from(call.options.window) if call.options.stay_in_window else None
        if window and pace and not pace.overstays and call.kind != Kind.INLINE:
            closes_at = window.next_change(now) if window.is_open(now) else now
            self._plan(closes_at + (yields_after or 0), self._checkpoint, run)

    def _doubt_by_now(self) -> Doubt | None:
        doubt = self._first_doubt
        return doubt if doubt and doubt.since <= self._memory.time else None

    def _doubt(self, cause: str) -> None:
        self._first_doubt = self._doubt_by_now() or Doubt(self._memory.time, cause)

    def _plan(self, moment: float, act: Callable[[_Run], None], run: _Run) -> None:
        if moment <= run.turn.end:
            heappush(self._agenda, (moment, next(self._numbers), act, run))

    def _plan_yield(self, run: _Run) -> None:
        call = run.turn.call
        if self._cause_to_yield(call) is None:
            self._ready_to_yield[call.id] = None
        else:
            self._ready_to_yield.pop(call.id, None)
            self._plan(self._memory.time + (run.yields_after or 0), self._checkpoint, run)

    def _cause_to_yield(self, call: Call) -> str | None:
        """The task that it would step aside for, or "" if that is no task."""
        memory, now = self._memory, self._memory.time
        pauses = memory.pauses()
        block = hindrance(call, pauses, now)
        if block and (block.reason == Reason.PAUSED or call.options.stay_in_window):
            return ""
        if now < _slice_end(call):
            return None
        return successor(call, memory.claims(call.leases), self.scenario.slots, pauses, now)

    def _checkpoint(self, run: _Run) -> None:
        call = run.turn.call
        if (rival := self._cause_to_yield(call)) is None:
            self._ready_to_yield[call.id] = None
        else:
            self._work_left[call.id] = run.turn.end - self._memory.time
            self._end(run, Ending(Result.YIELDED, block=Block(Reason.YIELDED, rival)))

    def _finish(self, run: _Run) -> None:
        self._end(run, Ending(Result.SUCCEEDED))

    def _end(self, run: _Run, ending: Ending) -> None:
        call_id = run.turn.call.id
        del self._runs[call_id]
        self._ready_to_yield.pop(call_id, None)
        self._turns.append(run.turn._replace(end=self._memory.time))
        self._decide(lambda d: [end_run(d, call, ending) for call in d.calls.among([call_id])])


def waiter_key(call: Call) -> object:
    """Its id, except that a tick which replaces another carries on that one's wait."""
    return (call.origin.twin, call.wait) if call.kind == Kind.TICK else call.id


def _memory_of(scenario: Scenario) -> Memory:
    numbers = (getattr(c.state, name, 0) for c in scenario.calls for name in ("fence", "sequence"))
    memory = Memory(scenario.now, max(numbers, default=0))
    memory.start_logs = {x: scenario.start_logs.get(x, StartLog()) for x in scenario.leases()}
    memory.all_pauses = [pause for pause in scenario.pauses if pause.ends_at > scenario.now]
    for call in map(Call.copy, scenario.calls):
        # A living process goes on renewing its hold, or asking for its turn.
        if call.stage == Stage.RUNNING and not call.hold_expired(scenario.now):
            call.amend(held_until=inf)
            call.due_at = None
        elif call.kind == Kind.INLINE and (call.expires_at or inf) > scenario.now:
            call.expires_at = None
        memory.put(call)
    waiting = Counter(call.task for call in scenario.calls if call.counts_as_waiting)
    for task in {call.task for call in scenario.calls} & scenario.streaks.keys():
        memory.streak_rows[task] = replace(scenario.streaks[task], waiting=waiting[task])
    for series in scenario.series:
        if series.succeeded_at is not None:
            memory.note_success(series.tick.task, series.tick.origin.twin, series.succeeded_at)
    return memory


def _sweep(decision: Decision, call_ids: list[str]) -> None:
    for call in decision.calls.among(call_ids):
        decision.calls.touch(call)


def _slice_end(call: Call) -> float:
    return call.hold.started_at + call.options.time_slice


@lru_cache(maxsize=1024)
def _never_expired(options: Options) -> Options:
    return replace(options, lease_ttl=inf)
