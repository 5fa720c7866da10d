"""The rules on a store kept in memory, with a clock that moves only when told to."""

from copy import copy
from dataclasses import replace
from itertools import count

from maintenance.rules import endings, jobs, settling
from maintenance.rules.arrivals import Arrival, Delivery, Process, Started, arrive
from maintenance.rules.calls import Call, Kind, Origin, Wake
from maintenance.rules.digests import digest
from maintenance.rules.options import Options
from maintenance.rules.records import PastRun, Pause, Result, reached
from maintenance.rules.stages import CLAIMING, New, Stage


class Memory:
    """A `Source`. It counts the calls it hands out, as a measure of a decision's cost."""

    def __init__(self):
        self.time, self.last_number, self.calls_read = 1_000_000.0, 0, 0
        self.stored, self.streak_rows, self.job_states = {}, {}, {}
        self.all_pauses, self.runs, self.ended_streaks = [], [], []

    def now(self):
        return self.time

    def counter(self):
        return self.last_number

    def pauses(self):
        return [pause for pause in self.all_pauses if pause.ends_at > self.time]

    def _read(self, calls):
        calls = [call.copy() for call in calls]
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
        return self._read(c for c in self.stored.values() if c.origin.twin in keys)

    def backlog(self, key, limit):
        calls = (c for c in self.stored.values() if getattr(c.state, "backlog", None) == key)
        return self._read(sorted(calls, key=lambda c: (c.state.position, c.state.sequence))[:limit])

    def backlogged_heads(self, key):
        everyone = self.stored.values()
        return self._read(c for c in everyone if getattr(c.state, "job_backlog", None) == key)

    def waking(self, task, app, queue, limit):
        woken = (c for c in self.stored.values() if c.stage in (Stage.GRANTED, Stage.LAPSED))
        return [c.id for c in woken if (c.task, c.origin.queue) == (task, queue)][:limit]

    def longest_deferred(self, task, limit):
        waiting = [c for c in self.stored.values() if c.task == task and c.in_streak]
        rows = ((c.id, c.wait.deferred_since) for c in waiting)
        return sorted(rows, key=lambda row: row[1])[:limit]

    def streaks(self, tasks):
        return [copy(self.streak_rows[task]) for task in tasks if task in self.streak_rows]

    def refusals(self, task, limit):
        refused = [s for s in self.job_states.values() if s.task == task and s.refused_since]
        return sorted(refused, key=lambda s: s.refused_since)[:limit]

    def job_state(self, job_id):
        return self.job_states.get(job_id)

    def results(self, call_id):
        own = [run for run in self.runs if run.call.id == call_id]
        return [PastRun(run.call.hold.fence, run.result, run.call.token) for run in own]

    def twin_succeeded(self, task, twin, arrived_after):
        return any(
            (run.call.origin.twin, run.result) == (twin, Result.SUCCEEDED)
            and run.call.arrived_at > arrived_after
            for run in self.runs
        )

    def commit(self, changes):
        self.last_number = changes.counter
        for before, after in changes.calls:
            if after:
                self.stored[after.id] = after.copy()
            else:
                del self.stored[before.id]
        self.streak_rows = {k: v for k, v in (self.streak_rows | changes.streaks).items() if v}
        self.job_states = {k: v for k, v in (self.job_states | changes.job_states).items() if v}
        self.runs += changes.runs
        self.ended_streaks += changes.ended_streaks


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
        value, changes, effects = settling.decide(work, self.memory, self.slots, lambda app: True)
        self.memory.commit(changes)
        for call in effects.outbox:
            if call.stage == Stage.DROPPED:
                self.dropped[call.id] = call.state.cause
                del self.memory.stored[call.id]
            else:
                self.wakes.append((call.copy(), self.now))
        return value

    def send(
        self,
        task,
        leases,
        *,
        max_wait=600,
        tick=False,
        ttl=1e9,
        expires_in=None,
        queue="",
        key=None,
        priority=0,
    ):
        number = next(self._ids)
        twin = f"{task}{sorted(leases)}{key}{queue}" if tick else ""
        call = Call(
            id=f"job{number}:0",
            task=task,
            kind=Kind.TICK if tick else Kind.CALL,
            options=Options(max_wait=max_wait, lease_ttl=ttl),
            lease_set=tuple(sorted(leases)),
            token="",
            job=jobs.keyed(task, key) if key else jobs.of_leases(task, tuple(sorted(leases))),
            origin=Origin(task_id=f"id{number}", queue=queue, twin=twin, priority=priority),
            expires_at=expires_in and self.now + expires_in,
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
                decision, decision.calls.get(call.id), endings.Ending(result, **ending)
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
                if reached(call.due_at, self.now) or reached(call.wake.wake_at, self.now)
            ]
            if not due:
                return
            self.decide(
                lambda decision, due=due: [
                    decision.calls.touch(decision.calls.get(i)) for i in due[:3]
                ]
            )
        raise AssertionError("The sweep does not come to an end.")

    def _arrive(self, call, woken_at):
        delivery = Delivery(digest(call.id, woken_at)[:16], woken_at)
        runner = replace(call, token=f"{delivery.key}{next(self._ids)}", wake=Wake(), state=New())
        arrival = Arrival(call=runner, process=Process("host", 1), delivery=delivery)
        verdict = self.decide(lambda decision: arrive(decision, arrival))
        if isinstance(verdict, Started):
            self.starts.append(verdict.call.copy())
        elif getattr(verdict, "why", None):
            self.dropped[call.id] = verdict.why
