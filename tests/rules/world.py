"""The rules on a store kept in memory, with a clock that moves only when told to."""

from copy import copy
from itertools import count

from maintenance.rules import endings
from maintenance.rules.arrivals import Arrival, Started, arrive
from maintenance.rules.decision import Decision, copy_of
from maintenance.rules.records import CLAIMING, Call, Kind, PastRun, Pause, Result, Stage, reached
from maintenance.rules.settling import conclude


class Memory:
    """A `Source`. It counts the calls it hands out, as a measure of a decision's cost."""

    def __init__(self):
        self.time, self.turn, self.calls_read = 1_000_000.0, 0, 0
        self.stored, self.streak_rows, self.job_states = {}, {}, {}
        self.all_pauses, self.runs, self.ended_streaks = [], [], []

    def now(self):
        return self.time

    def last_turn(self):
        return self.turn

    def pauses(self):
        return [pause for pause in self.all_pauses if pause.ends_at > self.time]

    def _read(self, calls):
        calls = [copy_of(call) for call in calls]
        self.calls_read += len(calls)
        return calls

    def calls(self, ids):
        return self._read(self.stored[i] for i in ids if i in self.stored)

    def claims(self, leases):
        everyone = self.stored.values()
        return self._read(
            c for c in everyone if c.stage in CLAIMING and set(c.leases) & set(leases)
        )

    def twins(self, keys):
        return self._read(c for c in self.stored.values() if c.twin in keys)

    def backlog(self, lane, limit):
        calls = sorted((c for c in self.stored.values() if c.lane == lane), key=lambda c: c.turn)
        return self._read(calls[:limit])

    def longest_deferred(self, task, limit):
        waiting = [c for c in self.stored.values() if c.task == task and c.in_streak]
        return sorted(((c.id, c.deferred_since) for c in waiting), key=lambda row: row[1])[:limit]

    def streaks(self, tasks):
        return [copy(self.streak_rows[task]) for task in tasks if task in self.streak_rows]

    def refusals(self, task, limit):
        refused = [s for s in self.job_states.values() if s.task == task and s.refused_since]
        return sorted(refused, key=lambda s: s.refused_since)[:limit]

    def job_state(self, task, lease_set):
        return self.job_states.get((task, lease_set))

    def results(self, call_id):
        own = [run for run in self.runs if run.call.id == call_id]
        return [PastRun(run.call.turn, run.result, run.call.token) for run in own]

    def twin_succeeded(self, task, twin, started_after):
        return any(
            (run.call.twin, run.result) == (twin, Result.SUCCEEDED)
            and run.call.started_at > started_after
            for run in self.runs
        )

    def commit(self, decision):
        self.turn = decision.turn
        for call_id in decision.stored_calls:
            del self.stored[call_id]
        self.stored.update({call.id: copy_of(call) for call in decision.calls.values()})
        self.streak_rows = {k: v for k, v in (self.streak_rows | decision.streaks).items() if v}
        self.job_states = {k: v for k, v in (self.job_states | decision.job_states).items() if v}
        self.runs += decision.runs
        self.ended_streaks += decision.ended_streaks


class World:
    def __init__(self, slots=None):
        self.memory = Memory()
        self.slots = lambda lease: (slots or {}).get(lease, 1)
        self.wakes = []  # sent and not yet delivered: (call, time sent)
        self.dropped = {}  # why, by call id
        self.starts = []
        self._ids = count()

    @property
    def now(self):
        return self.memory.time

    def in_stage(self, *stages):
        return [call for call in self.memory.stored.values() if call.stage in stages]

    def decide(self, work):
        decision = Decision(self.memory, self.slots, lambda app: True)
        value = work(decision)
        conclude(decision)
        self.memory.commit(decision)
        for call in decision.outbox:
            if call.stage == Stage.DROPPED:
                self.dropped[call.id] = call.reason
                del self.memory.stored[call.id]
            else:
                self.wakes.append((copy_of(call), self.now))
        return value

    def send(self, task, leases, *, max_wait=600, tick=False, ttl=1e9, expires_in=None, **fields):
        number = next(self._ids)
        call = Call(
            id=f"job{number}:0",
            task_id=f"id{number}",
            task=task,
            lease_set=tuple(sorted(leases)),
            max_wait=max_wait,
            max_hold=3600,
            lease_ttl=ttl,
            kind=Kind.TICK if tick else Kind.CALL,
            twin=f"{task}{sorted(leases)}" if tick else "",
            expires_at=expires_in and self.now + expires_in,
            **fields,
        )
        self._arrive(call, None)
        return call

    def deliver(self, position=0):
        call, sent_at = self.wakes.pop(position)
        self._arrive(call, sent_at)

    def deliver_all(self):
        while self.wakes:
            self.deliver()

    def finish(self, call, result=Result.SUCCEEDED, **ending):
        self.decide(
            lambda decision: endings.end_run(
                decision, decision.call(call.id), endings.Ending(result, **ending)
            )
        )

    def pause(self, scope, name, seconds):
        self.memory.all_pauses.append(Pause(scope, name, self.now, self.now + seconds))
        for call in self.in_stage(Stage.READY, Stage.GRANTED):
            call.due_at = self.now
        self.advance(0)

    def advance(self, seconds):
        """Move the clock, then sweep."""
        self.memory.time += seconds
        for _ in range(1000):
            due = [
                call.id
                for call in self.memory.stored.values()
                if reached(call.due_at, self.now) or reached(call.wake_at, self.now)
            ]
            if not due:
                return
            self.decide(
                lambda decision, due=due: [decision.touch(decision.call(i)) for i in due[:3]]
            )
        raise AssertionError("The sweep does not come to an end.")

    def _arrive(self, call, woken_at):
        runner = copy_of(call)
        runner.token = f"token{next(self._ids)}"
        arrival = Arrival(call=runner, woken_at=woken_at, redelivered=woken_at is None)
        verdict = self.decide(lambda decision: arrive(decision, arrival))
        if isinstance(verdict, Started):
            self.starts.append(copy_of(verdict.call))
        elif getattr(verdict, "why", None):
            self.dropped[call.id] = verdict.why
