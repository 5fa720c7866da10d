from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab

from maintenance import Deferred
from maintenance.exceptions import OperationError
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.status.current import read_status

from .stage import state, streak

OPS = actions.operator("ops", "deploy")
SCOPES = [(Scope.TASK, "backup"), (Scope.LEASE, "heavy"), (Scope.ALL, "")]


def move_to(stage, moment):
    stage.pass_time(datetime.fromisoformat(moment).timestamp() - read_status().now)


@pytest.mark.parametrize("target", SCOPES)
def test_a_pause_holds_work_back_counts_the_streak_and_ends_by_itself(stage, target):
    backup = stage.task("backup", max_wait=60)
    actions.pause(*target, 600, OPS)
    stage.tick(backup)
    tick = stage.tick(backup)
    with pytest.raises(Deferred, match="paused"):
        backup()
    stage.pass_time(500)
    status = read_status().task("backup")
    assert (status.state, status.severity, streak("backup").count) == ("paused", 1, 3)
    stage.pass_time(101)
    stage.work()
    assert (tick.state, state("backup")) == ("SUCCESS", "ok")


@pytest.mark.parametrize("target", SCOPES)
def test_resume_wakes_the_waiters_at_once(stage, target):
    actions.pause(*target, 600, OPS)
    result = stage.call(stage.task("backup"))
    actions.resume(*target, OPS)
    stage.work()
    assert result.state == "SUCCESS"
    with pytest.raises(OperationError):
        actions.resume(*target, OPS)


def test_a_paused_call_gives_up_its_grant_and_blocks_nobody(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup", max_wait=1))
    stage.call(stage.task("reindex"))
    holder.end()
    actions.pause(Scope.TASK, "backup", 600, OPS)
    stage.work()
    assert stage.runs == ["sync", "reindex"]


@pytest.mark.parametrize(
    ("sent", "opens"),
    [
        ("2031-01-10T12:00+01:00", "2031-01-10T23:00+01:00"),
        ("2031-03-30T04:00+02:00", "2031-03-30T23:00+02:00"),
        ("2031-10-26T02:00+02:00", "2031-10-26T23:00+01:00"),
    ],
)
def test_a_window_follows_celerys_time_zone(new_stage, sent, opens):
    stage = new_stage()
    stage.app.conf.timezone = ZoneInfo("Europe/Berlin")
    move_to(stage, sent)
    result = stage.call(stage.task("backup", window=crontab(hour="23,0,1"), max_wait=60))
    assert stage.call(stage.task("sync")).state == "SUCCESS"

    move_to(stage, opens.replace("23:00", "22:59"))
    assert (stage.messages(), streak("backup").reason) == ([], "outside-window")
    assert state("backup") == "waiting"
    stage.pass_time(61)
    stage.work()
    assert result.state == "SUCCESS"


def test_a_reservation_ends_when_its_window_closes(stage):
    move_to(stage, "2031-01-10T02:58+00:00")
    stage.start(stage.task("holder", lease="a"))
    stage.call(stage.task("both", lease=["a", "b"], window=crontab(hour=2)))
    small = stage.call(stage.task("small", lease="b"))
    assert small.state == "DEFERRED"
    stage.pass_time(121)
    stage.work()
    assert small.state == "SUCCESS"
