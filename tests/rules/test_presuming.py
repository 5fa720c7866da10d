"""A start that its hand-over has presumed comes to the same as one that is decided in full."""

import random

import pytest

from maintenance.rules import presuming
from maintenance.rules.stages import Stage
from tests.rules.world import World


def play(seed):
    """What operators and tasks could see after each step, and how many starts were presumed."""
    chance, world, seen, presumed = random.Random(seed), World(slots={"io": 3}), [], 0
    for _ in range(150):
        running = world.in_stage(Stage.RUNNING)
        if running and chance.random() < 0.45:
            world.finish(chance.choice(sorted(running, key=lambda call: call.id)))
        elif chance.random() < 0.1:
            world.send("backup", ["io"], max_wait=chance.choice([5, 600]))
        else:
            world.send("export", ["io", f"tenant-{chance.randrange(6)}"])
        presumed += sum(call.presumed for call, _ in world.wakes)
        world.deliver_all()
        streaks = world.memory.streak_rows.values()
        waits = {s.task: (s.since, s.count, s.waiting, s.reason, s.blocked_by) for s in streaks}
        seen.append(([call.id for call in world.starts], waits))
        world.advance(chance.uniform(0.1, 2))
    return seen, presumed


@pytest.mark.parametrize("seed", range(20))
def test_calls_start_in_the_same_order_and_streaks_say_the_same(monkeypatch, seed):
    seen, presumed = play(seed)
    monkeypatch.setattr(presuming, "presume_start", lambda *_: None)
    assert presumed > 10
    assert play(seed) == (seen, 0)


def test_a_presumed_start_reads_and_changes_only_its_own_call():
    world = World(slots={"io": 3})
    calls = [world.send("export", ["io", f"tenant-{number % 6}"]) for number in range(30)]
    world.finish(calls[0])
    ((woken, _),) = world.wakes
    before, read = dict(world.memory.stored), world.memory.calls_read
    streak = world.memory.streak_rows["export"]

    world.deliver()

    assert world.starts[-1].id == woken.id
    assert world.memory.calls_read - read == 1
    assert [i for i, call in world.memory.stored.items() if call != before[i]] == [woken.id]
    assert world.memory.streak_rows["export"] is streak
