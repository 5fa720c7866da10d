"""Whatever happens to calls, and however late the sweep comes, each runs once or is dropped."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from maintenance.rules import crowds, endings, ticks
from maintenance.rules.calls import Kind
from maintenance.rules.rates import Rate
from maintenance.rules.records import RELEASED, Block, Result, Scope, StreakEnd
from maintenance.rules.stages import CLAIMING, WAITING, Stage

from .world import World


class Story(World):
    """Each `do_` method is one thing that can happen."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        rates = {"a": Rate(2, 5), "b": Rate(1, 30), "t0": Rate(1, 20), "t1": Rate(3, 2)}
        rated = self.random.sample(sorted(rates), self.random.choice([0, 0, 1, 4]))
        super().__init__({"a": self.random.randint(1, 3)}, {x: rates[x] for x in rated})
        self.sharing = self.random.choice([0, 0.5, 0.9])
        self.tenants = self.random.choice([1, 3, 20])
        self.sent, self.dead = [], set()

    def pick(self, calls):
        return self.random.sample(calls, min(1, len(calls)))

    def living(self):
        return [call for call in self.in_stage(Stage.RUNNING) if call.token not in self.dead]

    def let_pass(self, seconds):
        self.memory.time += seconds
        for call in self.living():
            renewed = replace(call, due_at=self.now + 100)
            renewed.amend(held_until=self.now + 100)
            self.memory.put(renewed)

    def apply(self, rule, calls, *args):
        ids = [call.id for call in calls]
        self.decide(lambda decision: rule(decision, decision.calls.among(ids), *args))

    def do_send(self):
        choose, tenant = self.random.choice, f"t{self.random.randrange(self.tenants)}"
        call = self.send(
            choose("TTU"),
            choose([["a"], ["a"], ["a", "b"], ["a", tenant]]),
            key=choose([None, tenant]),
            tick=choose([True, False]),
            ttl=100,
            expires_in=choose([None, None, 3, 20]),
            priority=choose([0, 0, -1]),
            shared=[x for x in ("a", "b") if self.random.random() < self.sharing],
        )
        self.sent.append(call)

    def do_deliver(self):
        if self.wakes:
            self.deliver(self.random.randrange(len(self.wakes)))

    def do_end(self):
        results = [Result.SUCCEEDED, Result.FAILED, Result.YIELDED, Result.DEFERRED]
        for call in self.pick(self.living()):
            self.finish(call, self.random.choice(results), block=Block("x"), retry_after=10)

    def do_sweep(self):
        self.advance(0)

    def do_wait(self):
        self.let_pass(self.random.choice([1, 6, 110]))

    def do_lose_wake(self):
        del self.wakes[:1]

    def do_die(self):
        self.dead.update(call.token for call in self.pick(self.living()))

    def do_redeliver(self):
        for call in self.pick(self.in_stage(Stage.RUNNING)):
            self._arrive(call.copy(), None)

    def do_release(self):
        for call in self.pick(self.living()):
            self.decide(lambda d, call=call: endings.lose(d, d.calls.get(call.id), RELEASED))

    def do_look(self):
        """A decision that reads a queue and has nothing to change."""
        self.decide(lambda decision: decision.calls.load(["a"]))

    def do_cancel(self):
        self.apply(endings.cancel, self.pick(self.in_stage(*WAITING)), StreakEnd.REVOKED)

    def do_pause(self):
        self.pause(*self.random.choice([(Scope.LEASE, "b"), (Scope.TASK, "T")]), 5)

    def do_switch_schedule(self):
        parked = self.in_stage(*WAITING, Stage.STANDBY, Stage.SUSPENDED)
        for tick in self.pick([call for call in parked if call.kind == Kind.TICK]):
            self.apply(ticks.resume if tick.stage == Stage.SUSPENDED else ticks.suspend, [tick])

    def check(self):
        for task in "TU":
            streak, calls = self.memory.streak_rows.get(task), self.memory.stored.values()
            waiting = sum(call.task == task and call.counts_as_waiting for call in calls)
            assert waiting == (streak.waiting if streak else 0)
        assert all(call.wait for call in self.in_stage(Stage.BEHIND, Stage.BACKLOG))
        self.check_exclusion(self.living())

    def drain(self):
        for seconds in (1, 10, 110, 400, 2000, 4000, 4000):
            self.let_pass(seconds)
            self.do_look()
            self.advance(0)
            while self.wakes or self.living() or self.in_stage(Stage.THROTTLED):
                self.deliver_all()
                for call in self.living():
                    self.finish(call)
                if not self.wakes and self.in_stage(Stage.THROTTLED):
                    self.advance(2)


USUAL = [Story.do_send] * 4 + [Story.do_deliver, Story.do_end, Story.do_wait] * 2
RARE = [step for name, step in vars(Story).items() if name.startswith("do_") and step not in USUAL]


@pytest.mark.parametrize(("first_seed", "front"), [(1500, crowds.FRONT), (2100, 1), (200, 1)])
def test_no_call_is_stranded(first_seed, front, monkeypatch):
    monkeypatch.setattr(crowds, "FRONT", front)
    for seed in range(first_seed, first_seed + 100):
        story = Story(seed)
        steps = USUAL + story.random.sample(RARE, 4)
        for _ in range(40):
            story.memory.time += 0.01
            story.random.choice(steps)(story)
            story.check()
        story.drain()
        story.check_rates()

        left = set(story.memory.stored) - {call.id for call in story.in_stage(Stage.EXPIRED)}
        assert left == {call.id for call in story.in_stage(*CLAIMING) if call.token in story.dead}
        ran = {call.id for call in story.starts}
        assert all(call.id in ran or call.id in story.dropped for call in story.sent), seed
        final = (Result.SUCCEEDED, Result.FAILED)
        ends = Counter(run.call.id for run in story.runs if run.result in final)
        assert max(ends.values(), default=0) <= 1, seed
