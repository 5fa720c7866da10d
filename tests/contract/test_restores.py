"""What becomes of calls and holds once a restore is known. The fault tests restore real dumps."""

from maintenance import Defer, models
from maintenance.status.current import read_status
from tests.operator.command_tools import maintenance

from .stage import state, streak


def defer():
    raise Defer("later", retry_after=60)


def test_calls_of_every_stage_wait_until_an_operator_runs_them(stage):
    ran = []
    holding, sync = stage.start(stage.task("holder")), stage.task("sync", ran.append, max_wait=100)
    for number in range(5):
        stage.call(sync, number)
    stage.call(stage.task("sleeper", defer, lease="other"))
    holding.end()
    assert stage.messages()

    listed = maintenance("restored", "mark").out.split()
    assert listed[3:7] == ["sync", "5", "sleeper", "1"]
    stage.pass_time(101)
    stage.work()
    assert (ran, stage.runs.count("sleeper")) == ([], 1)
    assert (state("sync"), streak("sync").reason) == ("starved", "restored")
    assert "maintenance restored run" in maintenance("why", "sync").out

    stage.call(sync, "new")
    assert state("sync") == "starved"
    assert "Queued 5 calls of 'sync'." in maintenance("restored", "run", "sync").out
    stage.work()
    assert (ran, state("sync"), streak("sync")) == (["new", 0, 1, 2, 3, 4], "ok", None)
    assert streak("sleeper").reason == "restored"


def test_dropped_calls_end_as_revoked(stage):
    holding = stage.start(stage.task("holder"))
    call = stage.call(stage.task("sync"))
    maintenance("restored", "mark")
    assert "Left 1 restored call" in maintenance("requeue").error
    assert "Dropped 1 call of 'sync'." in maintenance("restored", "drop").out
    holding.end()
    stage.work()
    assert (call.state, streak("sync"), stage.runs) == ("REVOKED", None, ["holder"])
    assert maintenance("restored").out == "No restored call is waiting.\n"
    assert maintenance("restored", "run").code == 1
    assert models.Action.objects.filter(verb="restored").count() == 2


def test_a_restored_call_expires_and_nothing_merges_into_it(stage):
    holding, sync = stage.start(stage.task("holder")), stage.task("sync", merge=True)
    restored = stage.call(sync, expires=100)
    maintenance("restored", "mark")
    new = stage.call(sync)
    holding.end()
    stage.work()
    stage.pass_time(101)
    assert (restored.state, new.state) == ("REVOKED", "SUCCESS")


def test_the_backup_s_hold_ends_without_an_alarm_and_ticks_run(stage):
    backup, sync = stage.task("backup", lease_ttl=1000), stage.task("sync")
    held = stage.start(backup, headers={"periodic_task_name": "backup schedule"}).die()
    calls = [stage.call(sync) for _ in range(3)]
    ticks = [stage.tick(sync), stage.tick(backup)]
    maintenance("restored", "mark")
    stage.pass_time(1001, sweep=False)
    assert read_status().severity == 0

    stage.pass_time(0)
    stage.work()
    assert [call.state for call in calls + ticks] == ["DEFERRED"] * 3 + ["SUCCESS"] * 2
    assert read_status().severity == 0
    results = list(models.Run.objects.order_by("fence").values_list("result", "fence"))
    assert results[0] == ("ignored", held.hold.fence)
    assert results[1][1] > 10**15


def test_a_hold_that_outlives_the_mark_fails_like_any_other(stage):
    held = stage.start(stage.task("backup", lease_ttl=1000)).die()
    maintenance("restored", "mark")
    held.hold.checkpoint()
    stage.pass_time(1001)
    assert state("backup") == "failing"
