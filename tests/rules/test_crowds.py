"""However many tasks wait for a lease, a decision reads few, and the order stays the same."""

import random

import pytest

from maintenance.rules import crowds, endings
from maintenance.rules.records import Result, Scope, StreakEnd
from maintenance.rules.stages import WAITING, Stage

from .world import World


def turn(world):
    call = world.in_stage(Stage.RUNNING)[0]
    world.advance(1)
    world.send(call.task, ["heavy"])
    world.finish(call)
    world.deliver_all()


def crowded(tasks):
    world = World()
    for number in range(tasks):
        world.send(f"task{number}", ["heavy"])
        world.advance(0.01)
    return world


def test_a_turn_reads_no_more_with_ten_times_the_tasks():
    def cost(tasks):
        world = crowded(tasks)
        before = world.memory.calls_read
        turn(world)
        return world.memory.calls_read - before

    assert cost(400) == cost(40)


def test_a_streak_names_no_blocker_until_its_call_nears_the_front():
    world = crowded(30)
    streaks = world.memory.streak_rows
    assert (streaks["task29"].reason, streaks["task29"].blocked_by) == ("queued-behind", "")
    for _ in range(20):
        turn(world)
    assert (streaks["task29"].reason, streaks["task29"].blocked_by) == ("lease-held", "task20")
    assert streaks["task29"].costs["queued-behind"] == pytest.approx(8, abs=1.1)


def test_the_distant_calls_go_on_when_the_whole_front_is_cancelled_at_once():
    world = crowded(40)
    front = [call.id for call in world.in_stage(Stage.READY) if not call.distant]
    world.decide(lambda d: endings.cancel(d, d.calls.among(front), StreakEnd.REVOKED))
    world.finish(world.starts[0])
    world.deliver_all()
    assert world.starts[-1].task == f"task{len(front) + 1}"


def story(seed):
    """The tasks in the order of their starts, and whether any call was ever distant."""
    dice = random.Random(seed)
    world, distant = World({"a": dice.randint(1, 3)}), False
    for step in range(150):
        world.advance(dice.uniform(0.01, 1))
        number, roll = dice.randrange(14), dice.random()
        if roll < 0.5 and step < 90:
            leases = dice.choice([["a"]] * 5 + [["a", "b"], ["b"]])
            options = {"max_wait": 10 + 3 * number, "key": dice.choice("xy")}
            shared = ["a"] if number < 3 else []
            world.send(f"task{number}", leases, shared=shared, **options)
        elif roll < 0.55:
            world.pause(Scope.TASK, f"task{number}", 7)
        elif roll < 0.6 and (ids := sorted(call.id for call in world.in_stage(*WAITING))):
            ids = [dice.choice(ids)]
            world.decide(lambda d, i=ids: endings.cancel(d, d.calls.among(i), StreakEnd.REVOKED))
        elif roll > 0.75 and (running := world.in_stage(Stage.RUNNING)):
            call = min(running, key=lambda call: call.id)
            world.finish(call, dice.choice([Result.SUCCEEDED, Result.YIELDED]))
        world.deliver_all()
        distant = distant or any(call.distant for call in world.memory.stored.values())
    return [call.id for call in world.starts], distant


@pytest.mark.parametrize("seed", range(12))
def test_calls_start_in_the_order_that_reading_everything_gives(seed, monkeypatch):
    monkeypatch.setattr(crowds, "FRONT", 10**6)
    expected, _ = story(seed)
    monkeypatch.setattr(crowds, "FRONT", 1)
    assert story(seed) == (expected, True)
