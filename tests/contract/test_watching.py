"""A watched task has history, states and alerts, and otherwise behaves as plain Celery's."""

import time
from datetime import timedelta

import celery
import pytest
from celery import signals
from celery.beat import BeatLazyFunc
from celery.exceptions import Ignore
from celery.schedules import crontab
from django.contrib.auth.models import Group
from django.core.checks import run_checks
from django.db import IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from maintenance import Defer, Deferred, LeasedTask, current_hold, hold
from maintenance.beat import watching
from maintenance.celery import internals
from maintenance.celery.guard import guard_of
from maintenance.exceptions import OperationError
from maintenance.models import Call, Failure, Run
from maintenance.operations import actions, clocks
from maintenance.rules.arrivals import Arrival
from maintenance.rules.endings import Ending
from maintenance.rules.leases import Leases
from maintenance.rules.records import Result, Scope
from maintenance.runtime import heartbeat, recorder
from maintenance.runtime.inline import inline_call, this_process
from maintenance.status.current import read_status
from maintenance.store import orm, transactions
from maintenance.store.watching import Sighting, record
from maintenance.testing import busy
from tests.harness.waiting import wait_until
from tests.operator.command_tools import maintenance

from .stage import LONG_TTL, state, table_away

OPS = actions.operator("ops")


@pytest.fixture(autouse=True)
def _watch(transactional_db, settings, monkeypatch):
    settings.MAINTENANCE = {"WATCH": True, "LEASE_TTL": LONG_TTL}
    monkeypatch.setattr(watching, "_on_record", watching._TasksOnRecord())
    monkeypatch.setattr(watching, "_FRESH_SECONDS", 0)
    yield
    recorder.wait()


def plain(stage, body=None, name="report", **options):
    def run(*args, **kwargs):
        return body(*args, **kwargs) if body else "done"

    return stage.app.task(run, name=name, shared=False, lazy=False, **options)


@pytest.fixture(params=["WATCH", "lease=[]"])
def watched(request, stage, settings):
    """Makes the task `report`, watched in either way."""
    if request.param == "WATCH":
        return lambda body=None, **options: plain(stage, body, **options)
    settings.MAINTENANCE = {"LEASE_TTL": LONG_TTL}
    return lambda body=None, **options: plain(stage, body, base=LeasedTask, lease=[], **options)


def results():
    recorder.wait()
    return list(Run.objects.order_by("id").values_list("result", flat=True))


def bad_jobs():
    recorder.wait()
    task = read_status().task("report")
    return {task.job_name(finding): finding.state for finding in task.troubles()}


def tick(stage, task, name, *args):
    return stage.tick(task, *args, headers={"periodic_task_name": name})


def test_each_schedule_fails_on_its_own_and_a_call_by_hand_clears_only_its_own(stage, watched):
    broken = {"north", "south", "other"}
    task = watched(lambda region: 1 / (region not in broken))
    for region in ("north", "south", "west"):
        tick(stage, task, region, region)
    assert bad_jobs() == {"north": "failing", "south": "failing"}
    assert Failure.objects.count() == 2

    stage.call(task, "other")
    broken.clear()
    stage.call(task, "north")
    assert bad_jobs() == {"south": "failing", "": "failing"}
    assert "It is watched" in maintenance("why", "report").out
    assert "failing (watched)" in maintenance("status").out
    assert read_status().as_json()["tasks"][0]["watched"] is True


def test_a_task_that_no_schedule_sends_leaves_no_trace(stage):
    assert stage.call(plain(stage)).get() == "done"
    assert (results(), read_status().tasks) == ([], [])


def test_another_process_recognises_a_call_by_hand(stage, monkeypatch):
    task = plain(stage, iter([0, 1]).__next__)
    stage.tick(task)
    monkeypatch.setattr(watching, "_on_record", watching._TasksOnRecord())
    stage.call(task)
    assert results() == ["succeeded"] * 2


def test_nothing_holds_it_back_or_drops_it(stage, watched, settings):
    closed = crontab(minute=0, hour=0, day_of_month=29, month_of_year=2)
    settings.MAINTENANCE |= {"WINDOW": closed, "MERGE": True, "MIN_INTERVAL": 3600}
    settings.MAINTENANCE = settings.MAINTENANCE.copy()
    task = watched()
    actions.pause(Scope.ALL, "", 3600, OPS)
    ticks = [stage.tick(task), stage.tick(task)]
    task.apply_async()
    [message] = stage.lose()
    message.delivery_info["redelivered"] = True
    stage.execute([message, message])
    assert [each.get() for each in ticks] == ["done"] * 2
    assert (results(), state("report")) == (["succeeded"] * 4, "ok")
    assert "paused" not in maintenance("why", "report").out
    with pytest.raises(OperationError, match="only watched"):
        actions.pause(Scope.TASK, "report", 60, OPS)


def test_twins_run_together_and_a_dead_workers_run_is_lost(stage):
    task = stage.task("report", lease=[], lease_ttl=1000, max_hold=10)
    headers = {"periodic_task_name": "nightly"}
    runs = [stage.start(task, headers=headers) for _ in range(2)]
    assert state("report") == "running"
    stage.pass_time(11)
    assert state("report") == "overrunning"
    assert "look at its run, pid" in maintenance("why", "report").out
    assert "only watched" in maintenance("cancel", runs[0].result.id).error
    runs[0].end()

    stage.pass_time(2000)
    Call.objects.update(token="another")  # as if its process had stopped renewing
    Call.objects.update(held_until=read_status().now - 1)
    assert state("report") == "failing"
    stage.tick(task, headers=headers)
    assert (results(), state("report")) == (["succeeded", "lost", "succeeded"], "ok")
    runs[1].hold.checkpoint()
    runs[1].end()
    assert (runs[1].result.get(), results()[-1]) == ("held", "succeeded")


def test_retries_chains_and_ignore_are_celerys(stage, watched):
    def body(value=0):
        if not task.request.retries:
            raise task.retry(countdown=0)
        if value:
            raise Ignore
        return value + 1

    task = watched(body)
    first = stage.tick(task)
    stage.work()
    chained = (task.s() | task.s()).delay()
    stage.work()
    assert (first.get(), chained.parent.get(), chained.state) == (1, 1, "RETRY")
    assert results() == ["retried", "succeeded"] * 2 + ["retried", "ignored"]
    assert Run.objects.filter(job_name="report schedule", task_id=first.id).count() == 2


def test_a_stored_failure_counts(stage, watched):
    def body():
        task.backend.mark_as_failure(task.request.id, ValueError())
        raise Ignore

    task = watched(body)
    stage.tick(task)
    assert (results(), state("report")) == (["failed"], "failing")


def test_eager_calls_work_inside_atomic(stage, watched):
    task = watched(lambda name="tick": Group.objects.create(name=name).name)
    stage.tick(task)
    with transaction.atomic():
        assert (task.apply(["eager"]).get(), task("direct")) == ("eager", "direct")
    with pytest.raises(IntegrityError):
        task.apply(["eager"], throw=True)
    # A direct call of a plain task is a function call, which Celery itself does not see.
    assert results() == ["succeeded"] * (2 + isinstance(task, LeasedTask)) + ["failed"]


def test_it_keeps_its_class_hooks_and_message(stage):
    class Own(celery.Task):
        def __call__(self, *args, **kwargs):
            with pytest.raises(RuntimeError):
                current_hold()
            return [super().__call__(*args, **kwargs), self.backend.get_state(self.request.id)]

    task = plain(stage, base=Own, track_started=True)
    assert stage.tick(task).get() == ["done", "STARTED"]
    assert (results(), isinstance(task, LeasedTask)) == (["succeeded"], False)


def test_headers_name_the_job_but_what_handlers_put_on_the_request_does_not(stage):
    seen = []

    def handler(task, **_):
        task.request.span = object()
        seen.append(internals.headers_of(task.request))

    task = plain(stage)
    signals.task_prerun.connect(handler)
    try:
        stage.call(task, headers={"tenant": "a"})
        stage.call(task, headers={"tenant": "a", "headers": {"sentry-trace": "1"}})
        task.apply(headers={"tenant": "a"})
    finally:
        signals.task_prerun.disconnect(handler)
    assert seen == [{"tenant": "a"}, {"tenant": "a", "sentry-trace": "1"}, {"tenant": "a"}]


def test_a_key_that_raises_does_not_fail_it(stage):
    task = stage.task("report", lambda: "done", lease=[], key=lambda: 1 / 0)
    assert (stage.tick(task).get(), task()) == ("done", "done")
    assert results() == ["succeeded"] * 2


def test_runs_in_an_outage_are_recorded_after_it(stage, watched, monkeypatch):
    task = watched(lambda divisor: 1 / divisor)
    with monkeypatch.context() as impatient, table_away("maintenance_call"):
        impatient.setattr(recorder, "PATIENCE_SECONDS", 0)
        assert tick(stage, task, "good", 1).get() == 1
        assert isinstance(tick(stage, task, "bad", 0).result, ZeroDivisionError)
        ended_by = orm.now()
    assert (results(), bad_jobs()) == (["succeeded", "failed"], {"bad": "failing"})
    assert Run.objects.filter(ended_at__lt=ended_by + 0.5).count() == 2


def test_a_late_end_hides_no_later_one_but_takes_back_its_own_loss(stage):
    spec = guard_of(stage.task("report", lease=[], stale_after=10**6)).spec

    def sighting(ago, result=None):
        arrival = Arrival(call=inline_call(spec, Leases()), process=this_process())
        moment = time.monotonic() - ago
        return Sighting(spec, arrival, (), moment, result and Ending(result, "Error"), moment)

    record(sighting(50, Result.SUCCEEDED))
    record(sighting(60, Result.FAILED))
    assert (state("report"), Failure.objects.count()) == ("ok", 1)
    record(sighting(30, Result.FAILED))
    record(sighting(40, Result.SUCCEEDED))
    assert state("report") == "failing"

    record(silent := sighting(20))
    Call.objects.update(held_until=orm.now() - 1)
    record(sighting(0, Result.IGNORED))
    assert results()[-2:] == ["lost", "ignored"]
    for _ in range(2):  # as when the reply to its commit is lost
        record(silent._replace(ending=Ending(Result.SUCCEEDED)))
    assert (state("report"), len(results())) == ("ok", 6)


def test_a_run_whose_end_is_refused_does_not_go_on_showing_signs_of_life(stage, monkeypatch):
    def refuse(*_):
        raise IntegrityError

    run = stage.start(stage.task("report", lease=[], lease_ttl=1000))
    with monkeypatch.context() as broken:
        broken.setattr(transactions, "save", refuse)
        run.end()
        recorder.wait()
    assert run.result.get() == "held"
    assert run.hold._call.token not in heartbeat._current().renewals
    stage.pass_time(2000)
    assert (results(), state("report")) == (["lost"], "failing")


def test_a_run_that_was_taken_for_lost_is_on_record_once(stage):
    run = stage.start(stage.task("report", lease=[], lease_ttl=1000))
    Call.objects.update(token="another")  # as if its renewals were cut off
    stage.pass_time(2000)
    assert results() == ["lost"]
    run.end()
    assert (results(), state("report")) == (["succeeded"], "ok")


def test_a_call_parked_before_its_guard_came_off_runs_once(stage, settings):
    task = stage.task("report", time_slice=5)
    with busy("heavy"):
        result = stage.call(task)
    settings.MAINTENANCE = {"TASKS": {"report": {"lease": []}}}
    stage.work()
    assert (result.get(), results()) == ("report done", ["succeeded"])


@pytest.mark.parametrize("timing", [3600, timedelta(hours=1), crontab(minute=0)])
def test_an_entry_of_beat_schedule_turns_overdue(new_stage, timing):
    entry = {"task": "report", "schedule": timing}
    entries = {name: entry | {"args": [name]} for name in ("north", "south")}
    stage = new_stage(beat_schedule=entries)
    task = plain(stage, lambda region: None)
    clocks.start()
    assert state("report") == "new"
    stage.pass_time(2 * 3600 + 60)
    assert bad_jobs() == {"north": "overdue", "south": "overdue"}
    stage.call(task, "north", headers={"celery_beat_task": True})
    assert bad_jobs() == {"south": "overdue"}
    assert Run.objects.get().job_name == "north"
    assert maintenance("forget", "report", "--job", "south").code == 0
    assert bad_jobs() == {}


def test_an_entrys_failure_follows_its_edit_and_a_call_by_hand_clears_it(new_stage):
    entry = {"task": "report", "schedule": 3600, "args": [0]}
    stage = new_stage(beat_schedule={"hourly": entry})
    task = plain(stage, lambda divisor: 1 / divisor)
    clocks.start()
    stage.call(task, 0)
    assert bad_jobs() == {"hourly": "failing"}
    entry["args"] = [1]
    clocks.start()
    assert bad_jobs() == {"hourly": "failing"}
    stage.call(task, 1)
    assert bad_jobs() == {}


def test_ticks_of_an_entry_are_one_job_for_each_tenant_whatever_beat_computes(new_stage):
    entry = {"task": "report", "schedule": 3600, "kwargs": {"divisor": BeatLazyFunc(lambda: 0)}}
    stage = new_stage(beat_schedule={"hourly": entry})
    task = plain(stage, lambda divisor: 1 / divisor)
    for tenant, divisor in (("a", 0), ("b", 0), ("a", 1)):
        headers = {"celery_beat_task": True, "tenant": tenant}
        stage.call(task, kwargs={"divisor": divisor}, headers=headers)
    assert bad_jobs() == {"hourly, tenant=b": "failing"}


def test_beat_saves_its_count_without_our_tables(stage):
    pytest.importorskip("django_celery_beat")
    from tests.operator.schedule_tools import add, beat_sends, every

    plain(stage)
    schedule = add(task="report", **every(1))
    with CaptureQueriesContext(connection) as queries:
        beat_sends(schedule)
    assert {"maintenance_" in query["sql"] for query in queries} == {False}


def test_a_periodic_task_is_watched_from_its_creation(stage, settings):
    pytest.importorskip("django_celery_beat")
    from tests.operator.schedule_tools import add, every

    task = plain(stage)
    add("hourly", task="report", args="[1]", **every(1))
    add("misspelt", task="repotr", **every(1))
    stage.pass_time(2 * 3600 + 60)
    assert bad_jobs() == {"hourly": "overdue"}
    assert [t.name for t in read_status().tasks if t.facts.unknown_task] == ["repotr"]
    stage.call(task, 1)
    assert bad_jobs() == {}

    stage.pass_time(2 * 3600 + 60)
    settings.MAINTENANCE = {}
    assert bad_jobs() == {}
    assert "no longer watched" in maintenance("why", "report").out


def test_a_block_with_no_lease(stage):
    actions.pause(Scope.ALL, "", 3600, OPS)
    with hold([], name="report", stall_after=100) as held:
        held.checkpoint("half", done=1, total=2)
        wait_until(lambda: "50%" in maintenance("why", "report").out, "the progress")
        stage.pass_time(101)
        assert (held.cursor, state("report")) == ("half", "stalled")
        held.fail("no rows")
    assert (results(), state("report")) == (["failed"], "failing")
    with pytest.raises(RuntimeError, match="cannot raise Defer"), hold([], name="report"):
        raise Defer("later")
    with pytest.raises(ValueError, match="window cannot go with"):
        hold([], window=crontab(hour=1))


def test_a_lease_inside_and_around_a_watched_run(stage):
    def body():
        with hold("heavy", name="inner") as inner:
            return inner.fence

    task = stage.task("report", body, lease=[])
    with hold("heavy", name="outer") as outer:
        assert task() == outer.fence
    with busy("heavy"):
        assert stage.call(task).state == "FAILURE"


def test_a_block_that_defers_inside_a_watched_run_raises_deferred(stage, watched):
    def body():
        with pytest.raises(Deferred, match="later"), hold("heavy", name="inner"):
            raise Defer("later")
        return "done"

    assert stage.tick(watched(body)).get() == "done"
    assert results() == ["deferred", "succeeded"]


def test_a_watched_block_passes_a_deferral_on_to_the_guarded_run_around_it(stage):
    def body():
        with hold([], name="report"), hold("other", name="inner"):
            raise Defer("later")

    assert stage.call(stage.task("sync", body)).info["reason"] == "later"


def test_a_program_with_no_lease(new_site):
    site = new_site()
    run = ("maintenance", "run", "--name", "report")
    assert site.manage(*run, "--no-lease", "--", "false", check=False).returncode == 1
    assert site.task_status("report")["bad_jobs"][0]["failure"] == "reported: exit code 1"
    assert "Give either --no-lease" in site.manage(*run, "--", "true", check=False).stderr


@pytest.mark.parametrize(
    "option",
    [{"merge": True}, {"min_interval": 5}, {"window": crontab(hour=1)}, {"time_slice": 5}],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_hold_it_back_is_an_error(stage, option):
    stage.task("report", lease=[], **option)
    [error] = run_checks(tags=["maintenance"])
    assert (error.id, next(iter(option)) in error.msg) == ("maintenance.E002", True)


def test_a_wrong_value_of_watch_is_an_error(settings):
    settings.MAINTENANCE = {"WATCH": "yes"}
    [error] = run_checks(tags=["maintenance"])
    assert (error.id, "'WATCH'" in error.msg) == ("maintenance.E001", True)
