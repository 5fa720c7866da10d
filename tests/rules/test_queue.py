import pytest

from maintenance.rules.records import Result, Scope
from maintenance.rules.stages import Stage

from .world import World


def drain(world):
    while running := world.in_stage(Stage.RUNNING):
        world.advance(1)
        world.finish(running[0])
        world.deliver_all()
    return [call.task for call in world.starts]


def test_the_earliest_deadline_goes_first_whoever_came_first():
    world = World()
    world.send("holder", ["heavy"])
    world.send("patient", ["heavy"], max_wait=3600)
    world.advance(10)
    world.send("urgent", ["heavy"], max_wait=60)
    assert drain(world) == ["holder", "urgent", "patient"]


def test_a_backlog_does_not_bury_another_task_and_keeps_its_own_order():
    world = World()
    world.send("holder", ["heavy"])
    backlog = [world.send("sync", ["heavy"]).id for _ in range(20)]
    world.advance(1)
    world.send("backup", ["heavy"])
    assert drain(world)[:4] == ["holder", "sync", "backup", "sync"]
    assert [call.id for call in world.starts if call.task == "sync"] == backlog


def test_a_start_does_not_restamp_calls_that_share_no_lease_with_it():
    world = World()
    world.send("holder", ["tenant-2"])
    waiting = world.send("sync", ["tenant-2"])
    joined = world.now
    world.advance(50)
    world.send("sync", ["tenant-1"])
    assert world.memory.stored[waiting.id].place.joined_at == joined


def test_a_call_that_needs_two_leases_reserves_the_one_that_is_free():
    world = World()
    world.send("holder", ["a"])
    world.send("both", ["a", "b"])
    world.advance(1)
    world.send("small", ["b"])
    assert world.memory.streak_rows["small"].reason == "queued-behind"
    assert world.memory.streak_rows["small"].blocked_by == "both"
    assert drain(world) == ["holder", "both", "small"]


def test_a_queue_with_no_worker_idles_the_lease_for_one_grant_however_many_calls_it_has():
    world = World()
    holder = world.send("holder", ["heavy"])
    for _ in range(50):
        world.send("orphan", ["heavy"], queue="nobody", max_wait=1)
    backup = world.send("backup", ["heavy"])
    world.finish(holder)
    world.advance(5)
    assert world.memory.stored[backup.id].stage == Stage.GRANTED
    assert world.memory.streak_rows["orphan"].reason == "no-worker"


def test_calls_for_a_paused_tenant_do_not_hold_up_the_other_tenants():
    world = World()
    holder = world.send("holder", ["io"])
    for _ in range(30):
        world.send("sync", ["io", "tenant-1"])
    other = world.send("sync", ["io", "tenant-2"])
    world.pause(Scope.LEASE, "tenant-1", 3600)
    world.finish(holder)
    world.advance(0)
    assert world.memory.stored[other.id].stage == Stage.GRANTED


@pytest.mark.parametrize("leases", [lambda n: ["io"], lambda n: ["io", f"tenant-{n}"]])
def test_a_decision_reads_as_many_calls_behind_a_thousand_as_behind_ten(leases):
    def calls_read(waiting):
        world = World()
        holder = world.send("sync", leases(-1))
        for number in range(waiting):
            world.send("sync", leases(number))
        world.memory.calls_read = 0
        world.send("sync", leases(waiting))
        world.finish(holder, Result.SUCCEEDED)
        world.deliver_all()
        return world.memory.calls_read

    assert calls_read(1000) == calls_read(10)


def test_the_backlog_moves_up_when_the_shorter_of_two_pauses_ends():
    world = World()
    world.pause(Scope.LEASE, "io", 600)
    world.pause(Scope.LEASE, "tenant-1", 86400)
    for _ in range(3):
        world.send("sync", ["io", "tenant-1"])
    other = world.send("sync", ["io", "tenant-2"])
    world.advance(600)
    assert world.memory.stored[other.id].stage == Stage.GRANTED
