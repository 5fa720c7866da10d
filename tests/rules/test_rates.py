"""A rated lease is taken no more often than its rate, and hardly less."""

from collections import Counter
from unittest.mock import Mock

import pytest

from maintenance.rules import endings, throttling
from maintenance.rules.rates import Rate, StartLog
from maintenance.rules.records import Scope, StreakEnd
from maintenance.rules.stages import Stage

from .world import World


class Site(World):
    """Goes from timer to timer, as a sweeper does. Runs end at once, but for task `slow`."""

    def __init__(self, **rates):
        super().__init__(rates=rates)

    def call(self, calls=1, task="fetch", also=(), **options):
        for _ in range(calls):
            self.send(task, ["api", *also], shared=["api"], **options)

    def run(self, seconds, each_step=lambda: None):
        end = self.now + seconds
        while True:
            self.deliver_all()
            if quick := [call for call in self.in_stage(Stage.RUNNING) if call.task != "slow"]:
                self.finish(quick[0])
            elif self.memory.next_timer() < end:
                each_step()
                self.advance(max(0, self.memory.next_timer() - self.now))
            else:
                self.advance(end - self.now)
                self.check_rates()
                return

    def started(self, task="fetch"):
        return [call for call in self.starts if call.task == task]


@pytest.mark.parametrize("rate", [Rate(20, 1), Rate(1, 60), Rate(50, 900)])
def test_the_whole_allowance_is_used_and_no_more(rate):
    site = Site(api=rate)
    site.call(rate.starts * 6)
    site.run(rate.seconds * 3.5)
    assert len(site.starts) == rate.starts * 4
    assert site.memory.streak_rows["fetch"].reason == "rate-limited"


def test_a_log_stays_small_and_errs_only_towards_fewer_starts():
    rate, log, times = Rate(100_000, 100), StartLog(), [n * 0.05 for n in range(6000)]
    for moment in times:
        log = log.with_start(rate, moment)
    exact = sum(moment + 100 > times[-1] for moment in times)
    assert len(log.entries) <= 202
    assert exact <= log.used(rate, times[-1]) <= exact * 1.006


def test_tenants_get_equal_starts_even_while_no_run_ends():
    site = Site(api=Rate(10, 1))
    site.call(200, "slow", key="busy")
    site.run(2.5)
    site.call(30, "slow", key="quiet")
    site.call(30, "slow", key="new")
    before = len(site.starts)
    site.run(3)
    turns = Counter(call.job.name for call in site.starts[before:])
    assert sum(turns.values()) == 30
    assert max(turns.values()) - min(turns.values()) <= 2


def test_one_task_s_backlog_does_not_bury_another_task():
    site = Site(api=Rate(5, 1))
    site.call(100)
    site.run(2.5)
    site.call(task="report")
    site.run(1)
    assert site.started("report")


def test_a_call_that_waits_for_the_rate_reserves_no_other_lease():
    site = Site(api=Rate(1, 60))
    site.call()
    site.call(also=["heavy"], max_wait=1)
    site.send("backup", ["heavy"])
    assert site.started("backup")


def test_a_rate_combines_with_slots():
    site = Site(api=Rate(3, 10))
    for _ in range(5):
        site.send("slow", ["api"])
    for _ in range(3):
        (only,) = site.in_stage(Stage.RUNNING)
        site.finish(only)
        site.deliver_all()
    assert not site.in_stage(Stage.RUNNING)
    site.run(11)
    assert len(site.in_stage(Stage.RUNNING)) == 1


def test_tenants_that_have_spent_their_own_rates_do_not_hold_up_the_others():
    site = Site(api=Rate(2, 1), **dict.fromkeys("abcde", Rate(1, 3600)))
    for tenant in "abcde":
        site.call(3, also=[tenant])
    site.call(10, also=["unlimited"])
    site.run(7.5)
    assert Counter(call.leases[-1] == "unlimited" for call in site.starts) == {True: 10, False: 5}


def test_calls_that_wait_for_held_leases_keep_one_start_idle_at_most():
    site = Site(api=Rate(5, 1))
    for tenant in "abcdefgh":
        site.send("slow", [tenant])
        site.call(also=[tenant])
    site.call(40)
    site.run(4.5)
    assert len(site.started()) == 5 * 4


@pytest.mark.parametrize("other", [{}, {"heavy": Rate(1, 3)}, {"heavy": Rate(3, 0.7)}])
def test_a_call_that_needs_two_contended_leases_gets_its_turn(other):
    site = Site(api=Rate(1, 1), **other)
    site.call(60)
    for _ in range(60):
        site.send("slow", ["heavy"])
    site.advance(0.3)
    site.call(task="both", also=["heavy"])

    def end_slow_runs():
        for call in site.in_stage(Stage.RUNNING):
            site.finish(call)

    site.run(12, end_slow_runs)
    assert site.started("both")


def test_a_throttled_call_starts_once_its_rate_is_taken_off():
    site = Site(api=Rate(1, 3600))
    site.call(3)
    site.rates = {}.get
    site.decide(lambda d: [d.calls.touch(call) for call in d.calls.claiming("api")])
    site.deliver_all()
    assert len(site.starts) == 3


def test_a_start_that_is_given_up_goes_at_once_to_a_call_with_two_rates():
    site = Site(api=Rate(1, 600), tenant=Rate(1, 3600))
    site.pause(Scope.TASK, "other", 1)
    other = site.send("other", ["api"])
    site.advance(1)
    site.call(also=["tenant"])
    site.decide(lambda d: endings.cancel(d, d.calls.among([other.id]), StreakEnd.REVOKED))
    site.deliver_all()
    assert site.started()


def test_a_rate_running_out_takes_no_more_passes_with_more_waiters(monkeypatch):
    def passes(tasks):
        site = Site(api=Rate(2, 60))
        for number in range(tasks):
            site.send(f"task{number}", ["api"])
        with monkeypatch.context() as patch:
            patch.setattr(throttling, "apply_rates", spy := Mock(wraps=throttling.apply_rates))
            site.finish(site.starts[0])
        assert len(site.in_stage(Stage.THROTTLED)) == tasks - 2
        return spy.call_count

    assert passes(18) == passes(6)


def test_a_long_wait_for_one_rate_does_not_keep_another_idle():
    site = Site(api=Rate(1, 60), quota=Rate(20, 900))
    for _ in range(60):
        site.send("other", ["quota"], shared=["quota"])
    site.advance(1)
    site.call(task="both", also=["quota"], max_wait=1)
    site.call(30)
    site.run(890)
    assert len(site.started()) == 13
    site.run(20)
    assert site.started("both")
