"""The rules on a store kept in memory, with a clock that moves only when told to."""

from collections import Counter
from dataclasses import replace
from itertools import count

from maintenance.rules import endings, jobs, settling, watching
from maintenance.rules.arrivals import Arrival, Delivery, Process, Started, arrive
from maintenance.rules.calls import Call, Kind, Origin, Wake
from maintenance.rules.digests import digest
from maintenance.rules.memory import Memory
from maintenance.rules.options import Options
from maintenance.rules.records import Pause, Result
from maintenance.rules.stages import New, Stage


class World:
    def __init__(self, slots=None, rates=None):
        self.memory = Memory(1_000_000.0)
        self.slots = lambda lease: (slots or {}).get(lease, 1)
        self.rates = (rates or {}).get
        self.wakes = []  # sent and not yet delivered: (call, time sent)
        self.dropped = {}  # why, by call id
        self.starts, self.runs = [], []
        self._ids = count()

    @property
    def now(self):
        return self.memory.time

    def in_stage(self, *stages):
        return [call for call in self.memory.stored.values() if call.stage in stages]

    def check_exclusion(self, calls):
        """No lease has more plain holders than slots, or one beside a shared holder."""
        plain = Counter(lease for call in calls for lease in call.plain_leases)
        assert all(holders <= self.slots(lease) for lease, holders in plain.items())
        assert not plain.keys() & {lease for call in calls for lease in call.shared}

    def check_rates(self):
        for lease in {lease for call in self.starts for lease in call.leases}:
            if rate := self.rates(lease):
                times = [call.hold.started_at for call in self.starts if lease in call.leases]
                later = times[rate.starts :]
                assert all(a + rate.seconds <= b for a, b in zip(times, later, strict=False))

    def decide(self, work):
        value, changes, effects = settling.decide(
            work, self.memory, self.slots, lambda app: True, self.rates
        )
        self.memory.commit(changes)
        self.runs += changes.runs
        for call in effects.outbox:
            if call.stage == Stage.DROPPED:
                self.dropped[call.id] = call.state.cause
                self.memory.remove(call.id)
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
        shared=(),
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
            shared=tuple(sorted(set(shared) & set(leases))),
            origin=Origin(task_id=f"id{number}", queue=queue, twin=twin, priority=priority),
            expires_at=expires_in and self.now + expires_in,
        )
        self._arrive(call, None)
        return call

    def watch(self, task, ttl):
        call = Call(
            f"job{next(self._ids)}:0",
            task,
            Kind.CALL,
            Options(lease_ttl=ttl),
            (),
            "",
            jobs.of_leases(task, ()),
        )
        arrival = Arrival(call=call, process=Process("host", 1))
        self.decide(lambda decision: watching.start(decision, arrival, self.now))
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
        for call in self.in_stage(Stage.READY, Stage.THROTTLED, Stage.GRANTED):
            self.memory.put(replace(call, due_at=self.now))
        self.advance(0)

    def advance(self, seconds):
        """Move the clock, then sweep."""
        self.memory.time += seconds
        for _ in range(1000):
            due = self.memory.due(3)
            if not due:
                return
            self.decide(
                lambda decision, due=due: [decision.calls.touch(decision.calls.get(i)) for i in due]
            )
        raise AssertionError("The sweep does not come to an end.")

    def _arrive(self, call, woken_at):
        delivery = Delivery(digest(call.id, woken_at)[:16], woken_at, presumed=call.presumed)
        runner = replace(call, token=f"{delivery.key}{next(self._ids)}", wake=Wake(), state=New())
        arrival = Arrival(call=runner, process=Process("host", 1), delivery=delivery)
        verdict = self.decide(lambda decision: arrive(decision, arrival))
        if isinstance(verdict, Started):
            self.starts.append(verdict.call.copy())
        elif getattr(verdict, "why", None):
            self.dropped[call.id] = verdict.why
