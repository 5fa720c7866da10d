import json
import logging
from datetime import UTC, timedelta

import pytest
from django.utils import timezone

from maintenance import Defer, Deferred
from maintenance import outcomes as outcomes_module
from maintenance.exceptions import OperationError
from maintenance.models import Deferral, PastStreak
from maintenance.operations import actions
from maintenance.signals import task_deferred
from maintenance.status.current import read_status
from maintenance.store.sweeping import cancel_revoked
from maintenance.sweeper import periodic

from .stage import state, streak, table_away


def about(seconds):
    return pytest.approx(seconds, abs=20)


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(outcomes_module, "_last_logged", {})
    caplog.set_level(logging.INFO, logger="maintenance")
    return lambda: [record for record in caplog.records if hasattr(record, "outcome")]


def test_an_outcome_carries_the_start_of_the_streak_and_the_time_of_this_deferral(stage, outcomes):
    backup = stage.task("backup")
    stage.start(stage.task("sync"))
    stage.tick(backup)
    stage.pass_time(300)
    stage.tick(backup)

    first, second = outcomes
    assert first.deferred_since == first.deferred_at == second.deferred_since
    assert (second.deferred_at - second.deferred_since).total_seconds() == about(300)
    assert (second.count, second.reason, second.blocked_by) == (2, "lease-held", "sync")


def test_the_row_the_signal_the_log_and_the_celery_state_agree(stage, outcomes, logged):
    stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup"), "s3cret")

    row, (outcome,), (record,) = streak("backup"), outcomes, logged()
    expected = {
        "task_name": "backup",
        "deferred_since": row.deferred_since.isoformat(),
        "deferred_at": row.deferred_at.isoformat(),
        "count": 1,
        "reason": "lease-held",
        "blocked_by": "sync",
    }
    assert outcome.as_dict() == record.outcome == result.info == expected
    assert (row.count, row.reason, row.blocked_by) == (1, "lease-held", "sync")
    assert result.state == "DEFERRED"
    assert "s3cret" not in repr(vars(record))


def test_the_streak_survives_a_change_of_blocker(stage, outcomes, logged):
    backup = stage.task("backup", max_wait=3600)
    sync, summary = stage.task("sync", max_wait=1), stage.task("summary", max_wait=1)

    holder = stage.start(sync)
    for successor in (summary, sync, None):
        stage.tick(backup)
        stage.pass_time(100)
        if successor:
            following = stage.expect(successor)
            stage.work()
            holder.end()
            stage.run_held(following, stage.messages())
            holder = following

    own = [outcome for outcome in outcomes if outcome.task_name == "backup"]
    assert [outcome.blocked_by for outcome in own] == ["sync", "summary", "sync"]
    keys = [record.dedup_key for record in logged() if record.outcome["task_name"] == "backup"]
    assert keys == [("backup", "sync", "lease-held"), ("backup", "summary", "lease-held")]
    assert {outcome.deferred_since for outcome in own} == {own[0].deferred_at}, "streak restarted"
    assert [outcome.count for outcome in own] == [1, 2, 3]

    holder.end()
    stage.work()
    past = PastStreak.objects.get(task="backup")
    assert (past.how, past.count, past.longest_wait) == ("succeeded", 3, about(300))
    assert json.loads(past.costs) == {"sync": about(200), "summary": about(100)}


def test_a_failed_run_leaves_the_streak_and_a_success_ends_it(stage):
    backup = stage.task("backup", lambda divisor: 1 / divisor)
    holder = stage.start(stage.task("sync"))
    failed = stage.call(backup, 0)
    since = streak("backup").deferred_since
    holder.end()
    stage.work()
    assert (failed.state, streak("backup").deferred_since) == ("FAILURE", since)
    assert state("backup") == "failing"

    stage.call(backup, 1)
    assert (streak("backup"), state("backup")) == (None, "ok")


def test_a_success_leaves_the_streak_of_a_co_starved_sibling(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    stage.call(stage.task("reindex"))
    sibling = streak("reindex").deferred_since
    holder.end()
    stage.execute(stage.messages())
    assert list(Deferral.objects.values_list("task_name", "deferred_since")) == [
        ("reindex", sibling)
    ]


def test_after_one_tenants_success_the_streak_goes_on_from_the_oldest_that_waits(stage, outcomes):
    sync = stage.task("sync", lambda tenant: tenant, lease="tenant-{tenant}", max_wait=150)
    first = stage.start(stage.task("import-1", lease="tenant-1"))
    stage.start(stage.task("import-2", lease="tenant-2"))
    stage.call(sync, 1)
    stage.pass_time(100)
    stage.call(sync, 2)
    first.end()
    stage.work()
    assert streak("sync").deferred_since == outcomes[1].deferred_at

    stage.pass_time(200)
    stage.call(sync, 3)
    assert state("sync") == "starved"


def test_one_tenants_failure_outlasts_anothers_success(stage):
    sync = stage.task("sync", lambda tenant, divisor: 1 / divisor, lease="tenant-{tenant}")
    stage.call(sync, 1, 0)
    stage.call(sync, 2, 1)
    assert state("sync") == "failing"
    stage.call(sync, 1, 1)
    assert state("sync") == "ok"


def test_revoking_the_last_waiting_call_ends_the_streak(stage):
    backup = stage.task("backup")
    stage.start(stage.task("sync"))
    one, other = stage.call(backup), stage.call(backup)
    cancel_revoked([one.id])
    assert (one.state, other.state, streak("backup").count) == ("REVOKED", "DEFERRED", 2)
    cancel_revoked([other.id])
    assert (streak("backup"), PastStreak.objects.get().how) == (None, "revoked")


def test_forget_ends_the_streak_and_its_calls(stage):
    holder = stage.start(stage.task("sync"))
    result = stage.call(stage.task("backup"))
    assert actions.forget("backup", actions.operator("ops")) == 1
    holder.end()
    stage.work()
    assert (result.state, streak("backup"), stage.runs) == ("REVOKED", None, ["sync"])
    assert PastStreak.objects.get().how == "forgotten"


def test_a_run_that_defers_itself_has_had_no_turn(stage, outcomes):
    def body():
        raise Defer("replica-lag", retry_after=timedelta(minutes=1))

    result = stage.call(stage.task("report", body, max_wait=100, autoretry_for=(Exception,)))
    stage.pass_time(30)
    assert not stage.messages()
    for _ in range(2):
        stage.pass_time(61)
        stage.work()
    assert (stage.runs, result.state, state("report")) == (["report"] * 3, "DEFERRED", "starved")
    assert [outcome.reason for outcome in outcomes] == ["replica-lag"] * 3


def test_without_the_streak_store_the_outcome_has_no_start_and_the_call_comes_back(stage, outcomes):
    backup = stage.task("backup")
    holder = stage.start(stage.task("sync"))
    with table_away("maintenance_deferral"):
        result = stage.call(backup)
        with pytest.raises(Deferred) as direct:
            backup()

    expected = {"task_name": "backup", "reason": "store-unavailable"}
    assert result.info == outcomes[0].as_dict() == direct.value.outcome.as_dict() == expected
    assert outcomes[0].deferred_since is None
    (again,) = stage.messages()
    assert (again.headers["id"], again.headers["retries"]) == (result.id, 0)
    assert again.headers["eta"]
    holder.end()
    stage.work()
    assert result.get() == "backup done"


def test_a_broken_receiver_costs_no_call(stage):
    def broken(**_):
        raise RuntimeError

    holder = stage.start(stage.task("sync"))
    task_deferred.connect(broken)
    try:
        result = stage.call(stage.task("backup"))
    finally:
        task_deferred.disconnect(broken)
    holder.end()
    stage.work()
    assert result.get() == "backup done"


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_row_tells_the_time_whatever_the_time_zone(stage, outcomes, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kathmandu"
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    since = streak("backup").deferred_since
    assert (timezone.now() - since).total_seconds() == about(0)
    assert since.astimezone(UTC) == outcomes[0].deferred_since


def test_forgetting_one_lease_clears_its_failure_and_drops_no_call(stage):
    sync = stage.task("sync", lambda tenant: 1 / tenant, lease="tenant-{tenant}")
    stage.call(sync, 0)
    stage.start(stage.task("import", lease="tenant-2"))
    waiting = stage.call(sync, 2)
    actions.forget_jobs(read_status().task("sync"), actions.operator("ops"), lease="tenant-0")
    assert (state("sync"), waiting.state) == ("waiting", "DEFERRED")
    with pytest.raises(OperationError, match="Nothing is on record"):
        actions.forget_jobs(read_status().task("sync"), actions.operator("ops"), lease="tenant-0")


@pytest.mark.parametrize("deferred_again", [False, True])
def test_deleting_a_streak_by_hand_strands_no_call(stage, deferred_again):
    sync = stage.task("sync")
    holder = stage.start(stage.task("backup"))
    results = [stage.call(sync) for _ in range(5)]
    before = streak("sync")
    streak("sync").delete()
    results += [stage.call(sync)] if deferred_again else []
    holder.end()
    stage.execute(stage.messages())

    periodic.run_all()
    after = streak("sync")
    assert abs(after.deferred_since - before.deferred_since).total_seconds() < 60
    assert (after.max_wait, after.lease_set) == (before.max_wait, before.lease_set)
    stage.work()
    assert [result.state for result in results] == ["SUCCESS"] * len(results)
    assert streak("sync") is None
