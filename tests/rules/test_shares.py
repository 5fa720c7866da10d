"""Within a task, jobs share time. Within a job, priority decides, and then arrival."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maintenance.rules.backlog import WAKES_AT_ONCE
from maintenance.rules.queue import successor
from maintenance.rules.records import Result, Scope
from maintenance.rules.stages import Stage

from .world import World

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)


class Site(World):
    """Runs each call for as long as its job's calls take."""

    def __init__(self, seconds, slots=None):
        super().__init__(slots)
        self.seconds, self.held = seconds, Counter()

    def add(self, job, calls=1, leases=("heavy",), **options):
        return [self.send("sync", leases, key=job, **options) for _ in range(calls)]

    def end_next_run(self):
        def end_of(call):
            return call.hold.started_at + self.seconds.get(call.job.name, 1)

        call = min(self.in_stage(Stage.RUNNING), key=end_of)
        self.advance(max(0, end_of(call) - self.now))
        self.held[call.job.name] += self.now - call.hold.started_at
        self.finish(call)
        self.deliver_all()
        return call

    def run(self, runs):
        return [self.end_next_run().job.name for _ in range(runs)]


def test_a_newcomer_goes_next_however_long_the_backlogs_are():
    site = Site({})
    for job in "abcde":
        site.add(job, 20)
    site.run(12)
    site.add("quiet")
    assert site.run(2)[1] == "quiet"


@pytest.mark.parametrize("slots", [1, 3])
def test_backlogged_jobs_get_equal_time_and_not_equal_runs(slots):
    site = Site({"long": 0.8, "short": 0.08, "middling": 0.3}, {"heavy": slots})
    for job, calls in {"long": 30, "short": 250, "middling": 70}.items():
        site.add(job, calls)
    site.run(250)
    least, most = min(site.held.values()), max(site.held.values())
    assert most - least < 0.8 * (slots + 1) < 0.25 * least


def test_work_on_another_lease_does_not_upset_the_shares():
    site = Site({"long": 0.8, "short": 0.08, "elsewhere": 0.1})
    site.add("long", 20)
    site.add("short", 150)
    site.add("elsewhere", 250, leases=["other"])
    site.run(330)
    assert site.held["long"] == pytest.approx(site.held["short"], rel=0.15)


def test_a_job_that_sends_one_call_after_another_is_no_newcomer_each_time():
    site = Site({"long": 0.8, "short": 0.08})
    site.add("short", 200)
    site.add("long")
    for _ in range(150):
        if site.end_next_run().job.name == "long":
            site.add("long")
    assert site.held["long"] == pytest.approx(site.held["short"], rel=0.15)


@pytest.mark.parametrize("paused", [False, True])
def test_being_idle_or_paused_earns_no_credit(paused):
    site = Site({})
    site.add("busy", 100)
    if paused:
        site.pause(Scope.LEASE, "own", 50)
        site.add("late", 20, leases=["heavy", "own"])
    site.run(50)
    if not paused:
        site.add("late", 20)
    assert Counter(site.run(12))["late"] in (5, 6, 7)


@SEEDED
@given(
    last_run=st.integers(1, 12),
    newcomers=st.lists(st.tuples(st.sampled_from([0.5, 1, 4]), st.integers(1, 2)), min_size=1),
)
def test_a_job_waits_only_so_long_behind_a_stream_of_newcomers(last_run, newcomers):
    """Later newcomers pass it only until they have had as much time as its last run."""
    site, numbers = Site({"steady": last_run}), count()
    site.add("steady", 2)
    held_at_arrival = {}
    for turn in range(200):
        seconds, how_many = newcomers[turn % len(newcomers)]
        for _ in range(how_many):
            site.seconds[name := f"new{next(numbers)}"] = seconds
            held_at_arrival[name] = site.held.total() - site.held["steady"]
            site.add(name)
        if site.end_next_run().job.name == "steady" and turn:
            break
    assert site.held["steady"] == 2 * last_run
    assert max(held_at_arrival[name] for name in site.held if name != "steady") <= last_run


def test_within_a_job_priority_decides_and_then_arrival():
    site = Site({})
    bulk = site.add("a", 30, priority=5)
    site.advance(1)
    urgent = site.add("a", 2, priority=0)
    site.run(32)
    assert [c.id for c in site.starts] == [c.id for c in (bulk[0], *urgent, *bulk[1:])]


def test_an_urgent_call_takes_over_its_jobs_turn_and_no_other():
    site = Site({})
    site.add("a", 5)
    site.add("b", 5, priority=5)
    site.add("c", 5)
    (urgent,) = site.add("b", priority=0)
    assert site.run(3) == ["a", "b", "c"]
    assert site.starts[1].id == urgent.id


def test_calls_that_wait_for_their_own_job_reserve_nothing():
    world = World({"io": 3})
    for tenant in range(3):
        for _ in range(20):
            world.send("sync", ["io", f"tenant-{tenant}"])
    assert len(world.in_stage(Stage.RUNNING)) == 3


def test_a_long_run_steps_aside_for_another_job_only_once_it_has_held_more():
    site = Site({"a": 10, "b": 100})
    site.add("a", 2)
    site.add("b")
    site.run(1)
    (holder,) = site.in_stage(Stage.RUNNING)

    def advice(after):
        return successor(holder, site.memory.claims(["heavy"]), site.slots, [], site.now + after)

    assert (holder.job.name, advice(9), advice(11)) == ("b", None, "sync")
    site.advance(11)
    site.finish(holder, Result.YIELDED)
    assert [call.job.name for call in site.in_stage(Stage.GRANTED)] == ["a"]


def test_wakes_go_out_as_fast_as_workers_take_them():
    world = World()
    world.pause(Scope.ALL, "", 10)
    calls = [world.send("sync", [f"tenant-{number}"]) for number in range(200)]
    world.advance(10)
    wakes = 0
    while world.wakes:
        assert len(world.wakes) <= WAKES_AT_ONCE
        world.deliver()
        wakes += 1
        world.advance(0.1)
        world.finish(world.starts[-1])
    assert wakes == len(world.starts) == len(calls)


def test_a_decision_reads_as_many_calls_behind_a_thousand_jobs_as_behind_ten():
    def calls_read(jobs):
        site = Site({})
        for number in range(jobs):
            site.add(f"job{number}", 2)
        site.memory.calls_read = 0
        site.add("another")
        site.end_next_run()
        return site.memory.calls_read

    assert calls_read(1000) == calls_read(10)
