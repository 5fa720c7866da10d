import pytest

from maintenance.models import Call

from .stage import state, streak

TICK = {"headers": {"periodic_task_name": "backup schedule"}}


def test_a_hundred_ticks_leave_one_streak_and_one_run(stage):
    backup = stage.task("backup")
    holder = stage.start(stage.task("sync"))
    ticks = [stage.tick(backup) for _ in range(100)]
    assert (streak("backup").count, Call.objects.filter(task="backup").count()) == (100, 1)
    holder.end()
    stage.work()
    assert stage.runs == ["sync", "backup"]
    assert [tick.state for tick in ticks] == ["REVOKED"] * 99 + ["SUCCESS"]


def test_a_tick_keeps_the_place_of_the_one_it_replaces(stage):
    backup = stage.task("backup")
    holder = stage.start(stage.task("sync"))
    stage.tick(backup)
    stage.call(stage.task("reindex"))
    stage.pass_time(100)
    stage.tick(backup)
    holder.end()
    stage.work()
    assert stage.runs == ["sync", "backup", "reindex"]


def test_a_tick_takes_over_the_grant_of_its_twin(stage):
    backup = stage.task("backup")
    holder = stage.start(stage.task("sync"))
    stage.tick(backup)
    holder.end()
    assert stage.tick(backup).state == "SUCCESS"
    stage.work()
    assert stage.runs == ["sync", "backup"]


@pytest.mark.parametrize(("error", "runs"), [(None, 1), (RuntimeError(), 2)])
def test_a_tick_behind_its_running_twin_runs_only_if_that_fails(stage, outcomes, error, runs):
    backup = stage.task("backup")
    twin = stage.start(backup, **TICK)
    ticks = [stage.tick(backup) for _ in range(3)]
    twin.end(error)
    stage.work()
    assert (len(stage.runs), outcomes, state("backup")) == (runs, [], "ok")
    assert ticks[-1].state == ("SUCCESS" if error else "REVOKED")


@pytest.mark.parametrize(
    ("second", "runs"),
    [
        ({"headers": {"tenant": "b"}}, 2),
        ({"kwargs": {"full": True}}, 2),
        ({"retries": 1}, 2),
        ({"headers": {"traceparent": "00-ab", "sentry-trace": "cd", "baggage": "e"}}, 1),
        ({"headers": {"headers": {"sentry-trace": "cd"}}}, 1),
    ],
)
def test_what_makes_a_twin(stage, second, runs):
    backup = stage.task("backup")
    holder = stage.start(stage.task("sync"))
    stage.tick(backup)
    stage.tick(backup, **second)
    holder.end()
    stage.work()
    assert stage.runs.count("backup") == runs


def test_an_expired_tick_blocks_nobody_but_keeps_the_place_and_counts_as_waiting(stage):
    backup, sync = stage.task("backup", max_wait=60), stage.task("sync", max_wait=1)
    holder = stage.start(sync)
    expired = stage.tick(backup, expires=30)
    stage.pass_time(100)
    holder.end()
    assert (expired.state, stage.messages(), state("backup")) == ("REVOKED", [], "starved")

    holder = stage.start(sync)
    stage.call(stage.task("reindex", max_wait=1))
    stage.tick(backup)
    holder.end()
    stage.work()
    assert stage.runs[2:] == ["backup", "reindex"]
    assert not Call.objects.exists()


def test_min_interval_drops_a_second_beats_tick_but_not_after_a_failure(stage):
    backup = stage.task("backup", min_interval=50)
    stage.start(backup, **TICK).end(RuntimeError())
    first, second = stage.tick(backup), stage.tick(backup)
    by_hand = stage.call(backup)
    stage.pass_time(51)
    third = stage.tick(backup)
    states = [result.state for result in (first, second, by_hand, third)]
    assert states == ["SUCCESS", "REVOKED", "SUCCESS", "SUCCESS"]


@pytest.mark.parametrize(("merge", "runs"), [(False, 5), (True, 3)])
def test_ordinary_calls_merge_only_when_asked_and_never_out_of_a_canvas(stage, merge, runs):
    reindex = stage.task("reindex", merge=merge)
    holder = stage.start(reindex, 1)
    first, *later = (stage.call(reindex, 1) for _ in range(3))
    stage.call(reindex, 2)
    linked = stage.call(reindex, 1, link=stage.task("after", lease="other").si())
    holder.end()
    stage.work()
    assert stage.runs.count("reindex") == 1 + runs
    assert (first.state, linked.state) == ("SUCCESS", "SUCCESS")
    if merge:
        assert [str(result.info) for result in later] == [f"merged into {first.id}"] * 2


def test_an_expired_ticks_place_goes_to_its_schedules_next_tick_but_not_to_another_tenants(stage):
    backup = stage.task("backup", max_wait=60)
    holder = stage.start(stage.task("sync"))
    for day in ("monday", "tuesday"):
        stage.tick(backup, day, expires=30)
    stage.pass_time(100)
    holder.end()
    stage.tick(backup, "tuesday", headers={"tenant": "b"})
    assert state("backup") == "starved"
    stage.tick(backup, "wednesday")
    assert (state("backup"), Call.objects.count()) == ("ok", 0)
