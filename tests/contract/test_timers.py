"""A waiting call goes on when its time comes, whichever decision gets there first."""

import pytest

from maintenance.rules.records import Scope
from maintenance.store import operations, sweeping

OPERATOR = operations.Operator("ops", "")


def an_hour_later(stage):
    for _ in range(3):
        stage.work()
        stage.pass_time(1200)
    stage.work()


def test_a_dropped_tick_between_the_end_of_a_pause_and_the_sweep(stage):
    sync, backup = stage.task("sync", min_interval=3600), stage.task("backup")
    stage.tick(sync)
    operations.pause(Scope.TASK, "backup", 60, OPERATOR, "")
    call = stage.call(backup)
    stage.pass_time(61, sweep=False)
    stage.tick(sync)
    an_hour_later(stage)
    assert call.state == "SUCCESS"


@pytest.mark.parametrize("revoked", [True, False])
def test_a_call_behind_a_standby_tick_that_never_runs(stage, revoked):
    backup = stage.task("backup", key="db")
    first = stage.start(backup, headers={"periodic_task_name": "backup schedule"})
    tick, by_hand = stage.tick(backup, expires=None if revoked else 3), stage.call(backup)
    first.end(ValueError())
    if revoked:
        sweeping.cancel_revoked([tick.id])
    stage.pass_time(4)
    an_hour_later(stage)
    assert (tick.state, by_hand.state) == ("REVOKED", "SUCCESS")


def test_a_tick_replaces_a_twin_whose_grant_has_run_out(stage):
    holder, backup = stage.start(stage.task("sync")), stage.task("backup")
    stage.tick(backup)
    holder.end()
    stage.pass_time(6, sweep=False)
    tick = stage.tick(backup)
    an_hour_later(stage)
    assert tick.state == "SUCCESS"
