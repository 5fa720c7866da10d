"""Whatever happens, in whatever order: exclusion holds, no call is lost, and nobody starves."""

from collections import Counter
from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from maintenance.rules import endings
from maintenance.rules.calls import Kind
from maintenance.rules.queue import hindrance, successor
from maintenance.rules.rates import Rate
from maintenance.rules.records import Block, Result, Scope, StreakEnd
from maintenance.rules.stages import WAITING, Stage

from .world import World

SEEDED = settings(derandomize=True, deadline=None, database=None)
LEASES = ("a", "b", "c")
TASKS = {"sync": 10, "summary": 60, "backup": 600}

lease_sets = st.sets(st.sampled_from(LEASES), min_size=1)
slot_counts = st.fixed_dictionaries(dict.fromkeys(LEASES, st.integers(1, 3)))
shared_sets = st.sets(st.sampled_from(LEASES))
some_rates = st.dictionaries(
    st.sampled_from(LEASES), st.builds(Rate, st.integers(1, 4), st.sampled_from([1, 10]))
)
picks = st.integers(0, 99)


def pick(calls, number):
    return calls[number % len(calls)]


class Anything(RuleBasedStateMachine):
    @initialize(slots=slot_counts, rates=some_rates)
    def begin(self, slots, rates):
        self.world, self.sent = World(slots, rates), []

    @rule(
        task=st.sampled_from(sorted(TASKS)),
        leases=lease_sets,
        shared=shared_sets,
        tick=st.booleans(),
        expires_in=st.sampled_from([None, None, 3, 40]),
        queue=st.sampled_from(["default", "default", "slow"]),
        key=st.sampled_from([None, None, "north", "south"]),
        priority=st.sampled_from([0, 0, 5]),
        copies=st.sampled_from([1, 1, 2, 7]),
    )
    def send(self, task, leases, copies, **options):
        for _ in range(copies):
            self.sent.append(
                self.world.send(task, leases, max_wait=TASKS[task], ttl=100, **options)
            )

    @rule(task=st.sampled_from(["sync", "report"]))
    def watch(self, task):
        """Even under the name of a task that waits, as just after its guard has come off."""
        self.sent.append(call := self.world.watch(task, ttl=100))
        assert self.world.memory.stored[call.id].stage == Stage.RUNNING

    @invariant()
    def a_watched_call_only_ever_runs(self):
        calls = self.world.memory.stored.values()
        assert {call.stage for call in calls if not call.lease_set} <= {Stage.RUNNING}

    @precondition(lambda self: self.world.wakes)
    @rule(number=picks, fate=st.sampled_from(["arrives", "arrives", "twice", "lost"]))
    def wake(self, number, fate):
        wakes = self.world.wakes
        position = number % len(wakes)
        if fate == "twice":
            wakes.append(wakes[position])
        if fate == "lost":
            wakes.pop(position)
        else:
            self.world.deliver(position)

    @precondition(lambda self: self.world.in_stage(Stage.RUNNING))
    @rule(
        number=picks,
        result=st.sampled_from([Result.SUCCEEDED, Result.FAILED, Result.YIELDED, Result.DEFERRED]),
    )
    def finish(self, number, result):
        call = pick(self.world.in_stage(Stage.RUNNING), number)
        if not call.lease_set and result != Result.SUCCEEDED:
            result = Result.FAILED  # a watched run has no way to step aside
        self.world.finish(call, result, block=Block("replica-lag"), retry_after=20)

    @precondition(lambda self: self.world.in_stage(*WAITING))
    @rule(number=picks)
    def revoke(self, number):
        call_id = pick(self.world.in_stage(*WAITING), number).id
        self.world.decide(lambda b: endings.cancel(b, [b.calls.get(call_id)], StreakEnd.REVOKED))

    @rule(
        target_=st.sampled_from(
            [(Scope.ALL, ""), (Scope.TASK, "sync"), (Scope.LEASE, "a"), (Scope.LEASE, "b")]
        ),
        seconds=st.sampled_from([4, 50]),
    )
    def pause(self, target_, seconds):
        self.world.pause(*target_, seconds)

    @rule(seconds=st.sampled_from([0.5, 2, 6, 30, 120]))
    def wait(self, seconds):
        self.world.advance(seconds)

    @invariant()
    def no_lease_has_more_holders_than_slots(self):
        self.world.check_exclusion(self.world.in_stage(Stage.RUNNING, Stage.GRANTED))

    @invariant()
    def no_period_has_more_starts_than_its_rate(self):
        self.world.check_rates()

    @invariant()
    def fences_grow(self):
        fences = [call.hold.fence for call in self.world.starts]
        assert fences == sorted(set(fences))

    @invariant()
    def streaks_count_exactly_the_calls_that_wait(self):
        calls, streaks = self.world.memory.stored.values(), self.world.memory.streak_rows
        waiting = Counter(call.task for call in calls if call.counts_as_waiting)
        assert all(call.task in streaks for call in calls if call.in_streak)
        assert waiting == {task: s.waiting for task, s in streaks.items() if s.waiting}

    @invariant()
    def a_free_lease_is_never_left_idle_by_a_call_that_needs_nothing_else(self):
        world = self.world
        world.advance(0)
        busy = [
            call
            for call in world.in_stage(Stage.RUNNING, Stage.GRANTED)
            if not call.hold_expired(world.now)
        ]
        dead_routes = {(call.task, call.origin.queue) for call in world.in_stage(Stage.LAPSED)}
        spent = {call.claimed[-1] for call in world.in_stage(Stage.THROTTLED)}
        eligible = [
            call
            for call in world.in_stage(Stage.READY, Stage.BACKLOG, Stage.BEHIND)
            if not hindrance(call, world.memory.pauses(), world.now)
            and (call.stage == Stage.READY or (call.task, call.origin.queue) not in dead_routes)
            and (call.stage == Stage.READY or not any(map(world.rates, call.leases)) or not spent)
        ]
        assert busy or not eligible
        reserving = [call for call in eligible if len(call.leases) > 1]
        for call in (call for call in eligible if len(call.leases) == 1):
            (lease,) = call.leases
            ahead = [other for other in busy + reserving if lease in other.leases]
            kinds = {lease in other.shared for other in busy + eligible if lease in other.leases}
            taking_turns = ahead and len(kinds) == 2
            assert taking_turns or (not call.shared and len(ahead) >= world.slots(lease))

    def teardown(self):
        """Once the faults stop, every call has run to its end or been dropped for a reason."""
        if not hasattr(self, "world"):
            return
        world = self.world
        for _ in range(2000):
            world.deliver_all()
            if running := world.in_stage(Stage.RUNNING):
                world.finish(running[0])
            elif world.in_stage(*(set(Stage) - {Stage.EXPIRED})):
                world.advance(30)
            else:
                break
        assert {call.stage for call in world.memory.stored.values()} <= {Stage.EXPIRED}
        final = (Result.SUCCEEDED, Result.FAILED, Result.LOST)
        ends = Counter(run.call.id for run in world.runs if run.result in final)
        ends.update(world.dropped.keys())
        assert ends == Counter(call.id for call in self.sent)
        for call in self.sent:
            if call.kind == Kind.CALL and call.id in world.dropped:
                assert world.dropped[call.id] in ("expired", "revoked")


TestAnything = Anything.TestCase
TestAnything.settings = settings(SEEDED, max_examples=150, stateful_step_count=60)


rivals = st.lists(
    st.fixed_dictionaries(
        {
            "leases": lease_sets,
            "shared": shared_sets,
            "max_wait": st.integers(1, 120),
            "hold": st.integers(1, 20),
            "backlog": st.integers(1, 8),
            "yields": st.booleans(),
            "jobs": st.integers(1, 4),
        }
    ),
    min_size=1,
    max_size=4,
)


@settings(SEEDED, max_examples=200)
@given(
    rivals=rivals,
    slots=slot_counts,
    leases=lease_sets,
    shared=shared_sets,
    max_wait=st.integers(1, 120),
    arrives_after=st.integers(0, 60),
)
def test_the_wait_is_bounded_behind_rivals_that_never_let_up(
    rivals, slots, leases, shared, max_wait, arrives_after
):
    world = World(slots)
    by_name = {f"rival{n}": rival for n, rival in enumerate(rivals)}

    numbers = count()

    def send(name):
        rival = by_name[name]
        key = f"job{next(numbers) % rival['jobs']}"
        world.send(
            name, rival["leases"], max_wait=rival["max_wait"], key=key, shared=rival["shared"]
        )

    def one_second():
        world.advance(1)
        for call in world.in_stage(Stage.RUNNING):
            rival = by_name.get(call.task)
            if rival and world.now - call.hold.started_at >= rival["hold"]:
                if rival["yields"]:
                    world.finish(call, Result.YIELDED)
                else:
                    world.finish(call)
                    send(call.task)
                world.deliver_all()

    for name, rival in by_name.items():
        for _ in range(rival["backlog"]):
            send(name)
    for _ in range(arrives_after):
        one_second()

    holds = [rival["hold"] for rival in rivals]
    head_start = max(0, max_wait - min(rival["max_wait"] for rival in rivals))
    bound = head_start + sum(holds) + max(holds)
    world.send("backup", leases, max_wait=max_wait, shared=shared)
    for _ in range(bound):
        one_second()
    assert "backup" in [call.task for call in world.starts]


@settings(SEEDED, max_examples=100)
@given(rivals=rivals, slots=slot_counts, max_wait=st.integers(1, 120))
def test_a_run_steps_aside_exactly_when_it_would_not_get_straight_back_in(rivals, slots, max_wait):
    world = World(slots)
    world.send("long", ["a"], max_wait=max_wait)
    for number, rival in enumerate(rivals):
        world.send(
            f"rival{number}", rival["leases"], max_wait=rival["max_wait"], shared=rival["shared"]
        )
    world.advance(1)
    (holder,) = [call for call in world.in_stage(Stage.RUNNING) if call.task == "long"]

    advised = successor(holder, world.memory.claims(["a"]), world.slots, [], world.now)
    world.finish(holder, Result.YIELDED)

    assert (advised is None) == (world.memory.stored[holder.id].stage == Stage.GRANTED)
