"""The options and habits with which the package fits into a project that it does not know."""

import copy
import threading
from datetime import UTC, datetime

import celery
import pydantic
import pytest
from celery import Celery, Task
from celery.schedules import crontab
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import models
from django.test.utils import isolate_apps

from maintenance import Deferred, LeasedTask, current_hold, hold
from maintenance.celery import discovery
from maintenance.conf import config, parse
from maintenance.models import Deferral
from maintenance.signals import task_deferred

from .stage import state


def held_leases(*args, **kwargs):
    return list(current_hold().leases)


def test_the_app_s_task_class_is_kept_and_runs_under_the_lease(stage):
    seen = []

    class ProjectTask(Task):
        def before_start(self, *args):
            seen.append(("before_start", held_leases()))

        def __call__(self, *args, **kwargs):
            seen.append(("call", held_leases()))
            return super().__call__(*args, **kwargs)

        def on_success(self, *args):
            seen.append("on_success")

    stage.app.task_cls = ProjectTask
    backup = stage.task("backup")
    with hold("heavy"):
        call = stage.call(backup)
    assert (call.state, seen) == ("DEFERRED", [])
    stage.work()
    assert seen == [("before_start", ["heavy"]), ("call", ["heavy"]), "on_success"]


def test_a_task_class_that_guards_every_task_or_a_base_of_its_own_is_left_alone(new_stage):
    class Other(Task):
        pass

    class Own(LeasedTask, Other):
        pass

    class ProjectTask(Task):
        pass

    for task_cls, base in ((Own, None), (Own, Own), (ProjectTask, Own)):
        stage = new_stage()
        stage.app.task_cls = task_cls
        task = stage.task("backup", held_leases, base=base)
        assert not isinstance(task, ProjectTask)
        assert stage.call(task).result == ["heavy"]


@pytest.mark.parametrize(("setting", "shown"), [("RECEIVED", "RECEIVED"), (None, "PENDING")])
def test_deferred_state(stage, settings, outcomes, setting, shown):
    settings.MAINTENANCE = {"DEFERRED_STATE": setting}
    with hold("heavy"):
        call = stage.call(stage.task("backup"))
        assert (call.state, len(outcomes)) == (shown, 1)
    stage.work()
    assert call.state == "SUCCESS"


@pytest.mark.parametrize(("listed", "shown"), [("STARTED", "PENDING"), ("DEFERRED", "DEFERRED")])
def test_a_result_model_gets_only_a_state_that_it_lists(stage, monkeypatch, listed, shown):
    with isolate_apps("maintenance"):

        class JobResult(models.Model):  # noqa: DJ008
            status = models.CharField(max_length=20, choices=[(listed, listed)])

            class Meta:
                app_label = "maintenance"

    monkeypatch.setattr(type(stage.app.backend), "TaskModel", JobResult, raising=False)
    with hold("heavy"):
        assert stage.call(stage.task("backup")).state == shown


@pytest.mark.parametrize("model", [object, Deferral])
def test_a_result_model_of_another_shape_is_no_obstacle(stage, monkeypatch, model):
    monkeypatch.setattr(type(stage.app.backend), "TaskModel", model, raising=False)
    assert stage.call(stage.task("backup")).state == "SUCCESS"


@pytest.mark.parametrize("wrong", ["SUCCESS", "revoked", "", 1])
def test_deferred_state_cannot_claim_an_ending(wrong):
    assert "DEFERRED_STATE" in parse({"DEFERRED_STATE": wrong})[1][0]


@pytest.mark.parametrize("eager", [False, True])
def test_direct_wait_outlasts_a_holder(stage, eager):
    backup = stage.task("backup", direct_wait=60)
    holder = stage.start(stage.task("sync"))
    ending = threading.Thread(target=holder.end)

    def end_holder(**_):
        task_deferred.disconnect(end_holder)
        ending.start()

    task_deferred.connect(end_holder)
    assert (backup.apply().result if eager else backup()) == "backup done"
    ending.join()


def test_direct_wait_runs_out(stage):
    stage.start(stage.task("sync"))
    with pytest.raises(Deferred):
        stage.task("backup", direct_wait=0.2)()


class Order(pydantic.BaseModel):
    shop: int
    region: str = "north"


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="Celery 5.5 added pydantic=True")
def test_a_lease_template_reads_a_pydantic_argument(stage):
    lease = "{order.region}-{order.shop}"

    @stage.app.task(base=LeasedTask, lease=lease, pydantic=True, shared=False, bind=True)
    def ship(self, order: Order):
        return held_leases()

    with hold("north-7"):
        call = stage.call(ship, {"shop": "7"})
        assert call.state == "DEFERRED"
    stage.work()
    assert call.result == ship(Order(shop=7)) == ["north-7"]


def test_a_lease_listed_twice_is_refused_but_equal_names_from_arguments_are_one(stage):
    with pytest.raises(ImproperlyConfigured, match="'db' more than once"):
        stage.task("backup", lease=["db", "db"])()
    with pytest.raises(ValueError, match="'db' more than once"):
        hold(["db", "db"])
    move = stage.task("move", lambda a, b: held_leases(), lease=["db-{a}", "db-{b}"])
    swap = stage.task("swap", held_leases, lease=lambda *names: list(names))
    assert stage.call(move, 1, 1).result == ["db-1"]
    assert stage.call(swap, "db", "db").result == ["db"]


def test_hold_takes_the_default_window(stage, settings):
    settings.MAINTENANCE = {"WINDOW": crontab(hour=(datetime.now(UTC).hour + 12) % 24)}
    with pytest.raises(Deferred) as refusal, hold("heavy", name="deploy"):
        pass
    assert "window" in refusal.value.outcome.reason
    with hold("heavy", name="deploy", window=crontab()):
        pass


def test_hold_takes_the_default_stale_after(stage, settings):
    settings.MAINTENANCE = {"STALE_AFTER": 100}
    with hold("heavy", name="deploy"):
        pass
    assert state("deploy") == "ok"
    stage.pass_time(101)
    assert state("deploy") not in ("ok", "new")


def test_start_up_leaves_the_notify_setting_as_it_was(settings):
    notify = ["json://user:secret@127.0.0.1/", " Admins "]
    settings.MAINTENANCE = setting = {"NOTIFY": notify}
    before = copy.deepcopy(setting)
    apps.get_app_config("maintenance").ready()
    assert config().notify == (notify[0], "admins")
    assert before == settings.MAINTENANCE
    assert settings.MAINTENANCE["NOTIFY"] is notify
    assert {type(target) for target in notify} == {str}


@pytest.mark.parametrize("app_exists", [False, True])
def test_the_tasks_setting_guards_a_late_task_without_patching_celery(
    new_stage, settings, monkeypatch, app_exists
):
    monkeypatch.setattr("celery._state._on_app_finalizers", set())
    settings.MAINTENANCE = {"TASKS": {"late": {"lease": "heavy"}, "class": {"lease": "heavy"}}}
    classes = (Celery, Task, celery.app.registry.TaskRegistry)
    before = [dict(vars(each)) for each in classes]
    early = new_stage() if app_exists else None
    discovery.adopt_listed_tasks.__wrapped__()
    stage = early or new_stage()
    stage.app.finalize()

    class ClassBased(Task):
        name, run = "class", staticmethod(held_leases)

    assert stage.app.task(held_leases, name="late", shared=False)() == ["heavy"]
    assert stage.app.register_task(ClassBased)() == ["heavy"]
    assert not isinstance(stage.app.task(held_leases, name="other", shared=False), LeasedTask)
    assert [dict(vars(each)) for each in classes] == before


def test_an_absurd_retry_count_fails_the_call_and_does_not_bounce(stage):
    call = stage.call(stage.task("backup"), retries=10**20)
    assert "`retries` must be a whole number" in str(call.result)
    assert (stage.runs, stage.messages(), state("backup")) == ([], [], "failing")
