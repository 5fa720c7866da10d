"""Shared holders run together, never beside a plain one, and neither kind starves the other."""

import pytest

from maintenance.rules.backlog import WAKES_AT_ONCE
from maintenance.rules.queue import successor
from maintenance.rules.records import Result, Scope
from maintenance.rules.stages import Stage

from .world import World


class Site(World):
    def share(self, calls=1, task="job", also=(), **options):
        return [self.send(task, ["db", *also], shared=["db"], **options) for _ in range(calls)]

    def running(self):
        return sorted(call.task for call in self.in_stage(Stage.RUNNING))

    def finish_all(self):
        for call in self.in_stage(Stage.RUNNING):
            self.finish(call)
        self.deliver_all()


def test_the_plain_call_goes_after_the_present_holders_and_before_later_ones():
    site = Site()
    site.share(5)
    site.send("migrate", ["db"])
    site.advance(1)
    site.share(3, "late")
    assert site.running() == ["job"] * 5
    blockers = {task: s.blocked_by for task, s in site.memory.streak_rows.items()}
    assert blockers == {"migrate": "job", "late": "migrate"}
    site.finish_all()
    assert site.running() == ["migrate"]
    site.finish_all()
    assert site.running() == ["late"] * 3


def test_shared_holders_use_no_slot_and_keep_out_every_plain_slot():
    site = Site({"db": 3})
    site.share(5)
    site.send("dump", ["db"])
    site.send("dump", ["db"])
    assert site.running() == ["job"] * 5
    site.finish_all()
    assert site.running() == ["dump", "dump"]


@pytest.mark.parametrize("jobs", [1, 7, 200])
def test_a_backlog_is_let_in_without_a_sweep_and_without_a_flood_of_wakes(jobs):
    site = Site()
    migrate = site.send("migrate", ["db"])
    for number in range(200):
        site.share(key=f"tenant{number % jobs}")
    site.finish(migrate)
    while site.wakes:
        assert len(site.wakes) <= WAKES_AT_ONCE
        site.deliver()
    assert site.running() == ["job"] * 200


def test_a_shared_backlog_does_not_bury_the_next_plain_call():
    site = Site()
    first = site.send("migrate", ["db"])
    site.share(500)
    site.advance(1)
    site.send("dump", ["db"])
    site.advance(1)
    site.finish(first)
    site.deliver_all()
    assert 1 < len(site.running()) <= 2 * WAKES_AT_ONCE
    site.finish_all()
    assert site.running() == ["dump"]


def test_what_a_decision_reads_does_not_grow_with_the_holders():
    def cost(holders):
        site = Site()
        site.share(holders)
        before = site.memory.calls_read
        site.finish(*site.share())
        site.send("migrate", ["db"])
        site.finish(site.in_stage(Stage.RUNNING)[0])
        return site.memory.calls_read - before

    assert cost(1000) <= cost(10) + 2


def test_one_living_holder_among_many_dead_keeps_the_plain_call_out():
    site = Site()
    site.share(30, ttl=60)
    (alive,) = site.share(ttl=600)
    site.share(30, ttl=60)
    site.send("migrate", ["db"])
    site.advance(61)
    assert not site.wakes
    site.finish(alive)
    site.deliver_all()
    assert site.running() == ["migrate"]
    assert [run.result for run in site.runs].count(Result.LOST) == 60


def test_a_dead_shared_holder_is_put_on_record_though_nobody_needs_its_place():
    site = Site()
    site.share(ttl=60)
    site.advance(61)
    site.advance(60)
    assert [run.result for run in site.runs] == [Result.LOST]


@pytest.mark.parametrize("closed_at_first", [False, True])
def test_tenants_that_wait_for_their_own_leases_do_not_hold_up_the_others(closed_at_first):
    site = Site()
    migrate = closed_at_first and site.send("migrate", ["db"])
    for tenant in "abc":
        site.send("export", [tenant])
    for tenant in "abcd":
        site.share(2, also=[tenant])
    if migrate:
        site.finish(migrate)
    for _ in range(2):
        site.deliver_all()
        (job,) = [call for call in site.in_stage(Stage.RUNNING) if call.task == "job"]
        assert job.leases == ("d", "db")
        site.finish(job)


def test_a_paused_backlog_is_not_read_by_other_tasks_that_share_the_lease():
    site = Site()
    site.pause(Scope.TASK, "job", 600)
    for number in range(100):
        site.share(also=[f"tenant{number}"])
    before = site.memory.calls_read
    site.share(task="other")
    assert site.memory.calls_read - before < 5


def test_a_shared_run_steps_aside_for_a_plain_waiter_only():
    site = Site()
    site.share()
    site.send("export", ["a"])
    site.share(task="other", also=["a"])
    site.advance(1)

    def advice():
        holder = site.starts[0]
        return successor(holder, site.memory.claims(["db"]), site.slots, [], site.now)

    assert advice() is None
    site.send("migrate", ["db"])
    site.advance(1)
    assert advice() == "migrate"


@pytest.mark.parametrize("tenants", ["ab", "abc"])
def test_a_task_s_plain_call_is_not_crowded_out_by_its_shared_ones(tenants):
    site = Site()
    for tenant in tenants:
        site.send("export", [tenant])
        site.share(also=[tenant])
    site.send("job", ["db"])
    for _ in range(3):
        site.advance(1)
        site.share()
    assert site.running() == ["export"] * len(tenants)
    for _ in range(3):
        site.finish_all()
    assert any(call.plain_leases == ("db",) for call in site.starts)


@pytest.mark.parametrize("jobs", [1, 100])
def test_a_task_s_shared_calls_do_not_starve_its_plain_ones(jobs):
    site = Site()
    first, _ = site.send("job", ["db"], key="write"), site.send("job", ["db"], key="write")
    site.share(key="read")
    site.advance(10)
    site.finish(first)
    for number in range(40):
        site.share(key=f"read{number % jobs}")
        site.advance(1)
        site.deliver_all()
        for call in site.in_stage(Stage.RUNNING):
            if call.hold.started_at <= site.now - 3:
                site.finish(call)
    assert [call.job.name for call in site.starts].count("write") == 2
