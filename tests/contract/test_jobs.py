"""One job's success says nothing about another's."""

import pytest
from celery.exceptions import Ignore
from django.core import checks

from maintenance import Defer, current_hold, hold
from maintenance.models import Failure, JobState, Run
from maintenance.status.current import read_status
from maintenance.status.diagnosis import diagnose

from .stage import state, streak


def bad_jobs(name="backup"):
    task = read_status().task(name)
    return {task.job_name(finding): finding.state for finding in task.troubles()}


def why(name="backup"):
    status = read_status()
    return " ".join(diagnose(status, status.task(name)))


def tick(stage, task, schedule, *args, **headers):
    return stage.tick(task, *args, headers={"periodic_task_name": schedule, **headers})


@pytest.fixture
def broken():
    return {"secret-a"}


@pytest.fixture
def backup(stage, broken):
    def body(database="main"):
        if {database, (task.request.headers or {}).get("tenant")} & broken:
            raise OSError(database)

    task = stage.task("backup", body)
    return task


def test_one_schedules_success_does_not_clear_anothers_failure(stage, backup, broken):
    for _ in range(3):
        tick(stage, backup, "orders", "secret-a")
        tick(stage, backup, "users", "secret-b")
    assert bad_jobs() == {"orders": "failing"}
    assert "This concerns `orders`" in why()
    assert "secret" not in why() + repr(read_status().as_json())
    broken.clear()
    tick(stage, backup, "orders", "secret-a")
    assert state("backup") == "ok"


def test_one_tenant_header_among_many(stage, backup, broken):
    broken.add("acme")
    for tenant in ("acme", "bolt", "cork"):
        tick(stage, backup, "nightly", tenant=tenant, api_token="secret")
    assert bad_jobs() == {"nightly, tenant=acme": "failing"}
    broken.clear()
    stage.call(backup, headers={"tenant": "bolt", "api_token": "secret"})
    assert state("backup") == "failing"
    stage.call(backup, headers={"tenant": "acme", "api_token": "secret"})
    assert state("backup") == "ok"


@pytest.mark.parametrize("way", ["sent", "by keyword", "direct", "eager"])
def test_a_manual_call_clears_its_schedules_failure_and_no_other(stage, backup, broken, way):
    broken.add("secret-b")
    tick(stage, backup, "orders", "secret-a")
    tick(stage, backup, "users", "secret-b")
    broken.clear()
    call = {
        "sent": lambda database: stage.call(backup, database),
        "by keyword": lambda database: stage.call(backup, kwargs={"database": database}),
        "direct": backup,
        "eager": lambda database: backup.apply([database]),
    }[way]
    call("another")
    assert bad_jobs().keys() == {"orders", "users"}
    call("secret-a")
    assert bad_jobs() == {"users": "failing"}


def test_a_tick_does_not_clear_the_failure_of_a_call_with_other_arguments(stage, backup):
    stage.call(backup, "secret-a")
    tick(stage, backup, "users", "secret-b")
    assert bad_jobs() == {"": "failing"}


def test_a_manual_call_that_fails_is_put_down_to_its_schedule(stage, backup):
    tick(stage, backup, "orders", "secret-a")
    stage.call(backup, "secret-a")
    assert bad_jobs() == {"orders": "failing"}


@pytest.mark.parametrize("key", ["{path}", lambda path, divisor: path])
def test_a_dispatcher_has_one_job_for_each_key(stage, key):
    dispatch = stage.task("dispatch", lambda path, divisor: 1 / divisor, key=key)
    stage.tick(dispatch, "jobs.mail", 0)
    stage.tick(dispatch, "jobs.purge", 1)
    assert bad_jobs("dispatch") == {"jobs.mail": "failing"}
    dispatch("jobs.mail", 1)
    assert (state("dispatch"), JobState.objects.count()) == ("ok", 0)


@pytest.mark.parametrize("key", [7, "", "{nosuch}", "{", "{0}", ["{path}", 7], True])
def test_a_wrong_key_is_a_system_check_error(stage, key):
    stage.task("dispatch", lambda path: None, key=key)
    (error,) = [found for found in checks.run_checks() if found.id == "maintenance.E002"]
    assert "key" in error.msg


@pytest.mark.parametrize("value", [None, "", "x" * 201])
def test_a_call_whose_key_names_no_job_fails_until_one_runs(stage, value):
    dispatch = stage.task("dispatch", lambda path: None, key=lambda path: path)
    assert (stage.call(dispatch, value).state, stage.runs) == ("FAILURE", [])
    assert state("dispatch") == "failing"
    stage.call(dispatch, "jobs.mail")
    assert state("dispatch") == "ok"


def test_a_healthy_unscheduled_job_leaves_only_history(stage):
    sync = stage.task("sync", lambda tenant: None, lease="tenant-{tenant}")
    for tenant in range(3):
        stage.call(sync, tenant)
    assert [model.objects.count() for model in (JobState, Failure, Run)] == [0, 0, 3]


def test_hold_fail_records_a_failure_though_the_call_returns(stage):
    def body():
        current_hold().fail("3 of 5\nrows")
        return "done"

    assert stage.call(stage.task("backup", body)).get() == "done"
    assert "its last run reported `3 of 5 rows`" in why()


def test_hold_fail_lasts_across_a_yield(stage):
    def body():
        if current_hold().cursor is None:
            current_hold().fail("page 1")
            stage.call(rival)
            stage.pass_time(10, sweep=False)
            current_hold().checkpoint(1)

    rival = stage.task("rival", max_wait=1)
    stage.call(stage.task("backup", body, time_slice=0))
    stage.work()
    assert stage.runs == ["backup", "rival", "backup"]
    assert "reported `page 1`" in why()


def test_hold_fail_lasts_across_a_deferral(stage):
    def body():
        if len(stage.runs) == 1:
            current_hold().fail("page 1")
            raise Defer("later", retry_after=5)

    stage.call(stage.task("backup", body))
    stage.pass_time(6)
    stage.work()
    assert (len(stage.runs), state("backup")) == (2, "failing")


def test_hold_fail_in_a_block(stage):
    with hold("heavy", name="deploy") as held:
        with pytest.raises(ValueError, match="needs a reason"):
            held.fail(" ")
        held.fail("rolled back")
    assert "reported `rolled back`" in why("deploy")
    with hold("heavy", name="deploy"):
        pass
    assert state("deploy") == "ok"


@pytest.mark.parametrize(
    ("how", "expected"), [("task", "failing"), ("backend", "failing"), ("not at all", "new")]
)
def test_a_stored_failure_that_ignore_keeps(stage, how, expected):
    def body():
        if how == "task":
            task.update_state(state="FAILURE", meta={"exc_type": "OSError", "exc_message": []})
        elif how == "backend":
            task.backend.mark_as_failure(task.request.id, OSError())
        raise Ignore

    task = stage.task("backup", body)
    stage.call(task)
    assert state("backup") == expected


def test_retries_without_end_are_failing_after_max_wait(stage, broken):
    def body():
        if broken:
            raise task.retry(exc=OSError("secret"), countdown=0)

    task = stage.task("backup", body, max_wait=60, max_retries=None)
    stage.call(task)
    assert state("backup") == "new"
    stage.pass_time(61)
    stage.execute(stage.messages())
    assert "retried without success" in why()
    assert "last after OSError" in why()
    broken.clear()
    stage.work()
    assert (state("backup"), JobState.objects.count()) == ("ok", 0)


def test_a_streak_names_no_blocker_once_its_waiter_has_run_and_failed(stage, backup):
    holder = stage.start(stage.task("sync"))
    stage.call(backup, "secret-a")
    holder.end()
    stage.work()
    assert (state("backup"), streak("backup").blocked_by) == ("failing", "")
