"""An action does what its page showed, once, or nothing."""

import html
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import pytest
from celery import signals
from django.contrib import messages
from kombu import Producer

from maintenance import background
from maintenance.models import Action, Call
from maintenance.operations import actions, broker_timeouts, manual_runs
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.store import calls, operations
from tests.contract.stage import state

from .admin_pages import open_form, staff, url, words
from .command_tools import maintenance
from .test_admin_actions import schedule

COLLEAGUE = actions.operator("colleague", "new disks")


class Scene(NamedTuple):
    address: str
    change: Callable[[], object]  # what a colleague does while the page is open


def run(stage):
    stage.task("dump")
    return Scene(url("task_run", name="dump"), lambda: manual_runs.run_now("dump", COLLEAGUE))


def pause(stage):
    return Scene(url("task_pause_all"), lambda: actions.pause(Scope.ALL, "", 9000, COLLEAGUE))


def resume(stage):
    actions.pause(Scope.ALL, "", 600, COLLEAGUE)
    stage.call(stage.task("sync"))
    stage.pass_time(1)
    return Scene(url("task_resume_all"), pause(stage).change)


def release(stage):
    fence = stage.start(stage.task("sync")).hold.fence
    stage.call(stage.task("backup"))
    address = url("lease_release", name="heavy", fence=fence)
    return Scene(address, lambda: actions.release("heavy", fence, COLLEAGUE))


def stop(stage):
    (call,) = calls.find(stage.start(stage.task("sync")).result.id)
    address = url("task_cancel", name="sync", call=call.id)
    return Scene(address, lambda: actions.cancel(call, COLLEAGUE))


def drop(stage):
    first, backup = stage.start(stage.task("sync")), stage.task("backup")
    second = stage.expect(backup)
    stage.work()

    def let_it_start():
        first.end()
        stage.run_held(second, stage.messages())

    return Scene(url("task_cancel", name="backup", call=second.result.id), let_it_start)


def failing_tenants(stage):
    sync = stage.task("sync", lambda tenant: 1 / 0, lease=["io", "tenant-{tenant}"])
    stage.call(sync, 1)
    stage.call(sync, 2)
    return sync


def clear_one(stage):
    failing_tenants(stage)
    task = read_status().task("sync")
    job = task.troubles()[0].job.id
    address = url("task_clear", name="sync", job=job)
    return Scene(address, lambda: actions.forget_jobs(task, COLLEAGUE, job=job))


def clear_all(stage):
    sync = failing_tenants(stage)
    return Scene(url("task_clear", name="sync"), lambda: stage.call(sync, 3))


def forget(stage):
    stage.start(stage.task("sync"))
    old = stage.task("old")
    stage.call(old)
    return Scene(url("task_forget", name="old"), lambda: stage.call(old))


every_form = pytest.mark.parametrize(
    "scene", [run, pause, resume, release, stop, drop, clear_one, clear_all, forget]
)


def levels(response):
    return [message.level for message in response.context["messages"]]


def done():
    return Action.objects.filter(actor="admin").count()


def everything(stage):
    status = read_status()
    stored = list(Call.objects.order_by("id").values_list("id", "stage", "cancelled"))
    return status.pauses, [t.facts.job_states for t in status.tasks], stored, stage.messages()


@every_form
def test_a_double_submit_acts_once_and_is_no_failure(stage, admin_client, scene):
    submit = open_form(admin_client, scene(stage).address, length="1h")
    assert levels(submit()) == [messages.SUCCESS]
    before, again = everything(stage), submit()
    assert (levels(again), done(), everything(stage)) == ([messages.INFO], 1, before)


def test_a_ticket_is_spent_even_if_things_are_as_they_were(stage, admin_client):
    submit = open_form(admin_client, pause(stage).address, length="1h")
    submit()
    actions.resume(Scope.ALL, "", COLLEAGUE)
    assert (levels(submit()), read_status().pauses) == ([messages.INFO], [])


@every_form
def test_going_back_to_an_earlier_copy_of_the_form_does_nothing(stage, admin_client, scene):
    address = scene(stage).address
    earlier = open_form(admin_client, address, length="1h")
    open_form(admin_client, address, length="1h")()
    before = everything(stage)
    assert messages.SUCCESS not in levels(earlier())
    assert (done(), everything(stage)) == (1, before)


@every_form
@pytest.mark.parametrize("moment", ["before the request", "just before the transaction"])
def test_a_change_in_between_is_refused(stage, admin_client, monkeypatch, scene, moment):
    address, change = scene(stage)
    submit, before = open_form(admin_client, address, length="1h"), []

    def interfere(*args):
        monkeypatch.setattr(operations, "audited", audited)
        change()
        before.append(everything(stage))
        return args and audited(*args)

    audited = operations.audited
    if moment == "before the request":
        interfere()
    else:
        monkeypatch.setattr(operations, "audited", interfere)
    page = submit()
    assert "Nothing was" in words(page)
    assert messages.SUCCESS not in levels(page)
    assert (done(), [everything(stage)]) == (0, before)


def test_a_refused_form_shows_the_change_and_can_then_be_submitted(stage, admin_client):
    address, change = forget(stage)
    submit = open_form(admin_client, address)
    change()
    page = submit()
    assert "drops 2 waiting calls" in words(page)
    again = {"ticket": page.context["ticket"], "premise": page.context["proposal"].premise}
    assert "dropped 2 calls" in words(open_form(admin_client, address, **again)())


def test_a_post_without_a_page_does_nothing(stage, admin_client):
    admin_client.post(pause(stage).address, {"length": "1h", "reason": "why"})
    assert read_status().pauses == []


@pytest.mark.parametrize("edit", ["delete", "arguments"])
def test_run_now_is_refused_when_its_schedule_has_changed(stage, admin_client, edit):
    stage.task("dump", lambda dry_run=False: None)
    nightly = schedule(kwargs='{"dry_run": true}')
    submit = open_form(admin_client, url("task_run", name="dump"), schedule=nightly.pk)
    nightly.kwargs = "{}"
    nightly.delete() if edit == "delete" else nightly.save()
    assert "Nothing was done" in words(submit())
    assert stage.messages() == []


def test_a_tick_that_replaces_its_twin_does_not_refuse_forget(stage, admin_client):
    stage.start(stage.task("sync"))
    stage.tick(old := stage.task("old"))
    submit = open_form(admin_client, url("task_forget", name="old"))
    stage.tick(old)
    assert "dropped 1 call" in words(submit())


def test_forget_drops_more_calls_than_one_decision_takes(stage, admin_client, monkeypatch):
    monkeypatch.setattr(operations, "BATCH", 1)
    address, add_call = forget(stage)
    add_call()
    assert "dropped 2 calls" in words(open_form(admin_client, address)())
    assert (calls.count_parked("old", None), state("old")) == (0, "new")


def test_clearing_one_tenant_drops_no_call_and_leaves_the_others(stage, admin_client):
    sync = failing_tenants(stage)
    actions.pause(Scope.ALL, "", 600, COLLEAGUE)
    waiting = stage.call(sync, 3)
    offered = dict(
        admin_client.get(url("task_clear", name="sync")).context["proposal"].alternatives
    )
    assert set(offered) == {f"Clear only io, tenant-{n} (failing)" for n in (1, 2)}
    open_form(admin_client, offered["Clear only io, tenant-1 (failing)"])()
    failing = [job.lease_set for job in read_status().task("sync").facts.job_states]
    assert (failing, waiting.state) == ([("io", "tenant-2")], "DEFERRED")


def test_shortening_a_pause_takes_the_right_to_resume(stage, client):
    address, colleague_pauses = pause(stage)
    colleague_pauses()
    staff(client, "view_task", "pause_task")
    assert "permission to resume" in words(open_form(client, address, length="1s")())
    assert [p.actor for p in read_status().pauses] == ["colleague"]
    assert levels(open_form(client, address, length="1d")()) == [messages.SUCCESS]
    staff(client, "view_task", "pause_task", "resume_task")
    assert levels(open_form(client, address, length="1h")()) == [messages.SUCCESS]


def test_pages_and_answers_name_the_pause_that_still_holds_work_back(stage, admin_client):
    address = release(stage).address
    actions.pause(Scope.LEASE, "heavy", 600, COLLEAGUE)
    actions.pause(Scope.TASK, "backup", 600, COLLEAGUE)
    page = words(admin_client.get(address))
    assert ("is paused by colleague" in page, "at once" in page) == (True, False)
    (answer,) = open_form(admin_client, url("task_resume", name="backup"))().context["messages"]
    assert "Still paused: the lease heavy." in str(answer)


@pytest.fixture
def silence_broker(stage):
    """From then on, the broker accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def silence():
            stage.app.close()
            stage.app.amqp._producer_pool = None
            stage.app.conf.broker_write_url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
            stage.app.conf.broker_transport_options = {"max_retries": 0}
            stage.app.conf.task_publish_retry = False

        yield silence
    background.wait_for_all(60)


@pytest.mark.parametrize(
    ("scene", "said", "records"),
    [
        (run, "Nothing was sent", 0),
        (resume, "has taken effect", 1),
        (release, "has taken effect", 1),
    ],
)
def test_a_silent_broker_delays_no_answer(
    stage, admin_client, silence_broker, scene, said, records
):
    submit = open_form(admin_client, scene(stage).address)
    silence_broker()
    began = time.monotonic()
    page = submit()
    assert time.monotonic() - began < 5
    assert (said in words(page), done()) == (True, records)


def test_a_silent_broker_delays_no_command(stage, silence_broker, monkeypatch):
    monkeypatch.setattr(broker_timeouts, "BROKER_SECONDS", 0.2)
    resume(stage)
    silence_broker()
    began = time.monotonic()
    assert maintenance("resume", "--all").out == "Resumed everything.\n"
    assert time.monotonic() - began < 5


def test_a_send_that_fails_midway_is_not_called_a_success(stage, admin_client, monkeypatch):
    monkeypatch.setattr(stage.task("dump"), "apply_async", lambda *_, **__: 1 / 0)
    page = open_form(admin_client, url("task_run", name="dump"))()
    assert (levels(page), "may or may not" in words(page)) == ([messages.WARNING], True)


def test_a_jobs_page_offers_to_clear_and_list_only_that_job(stage, admin_client):
    failing_tenants(stage)
    stage.start(stage.task("io", lease="io"))
    stage.call(stage.app.tasks["sync"], 3)
    job = read_status().task("sync").troubles()[0].job.id
    markup = html.unescape(admin_client.get(url("task_detail", name="sync", job=job)).text)
    assert all(url(page, name="sync", job=job) in markup for page in ("task_clear", "task_parked"))


def test_run_now_publishes_with_the_requests_thread_local_state(stage, admin_client):
    def stamp(headers, **_):
        headers["tenant"] = getattr(local, "tenant", "public")

    local = threading.local()
    local.tenant = "acme"
    stage.task("dump")
    signals.before_task_publish.connect(stamp)
    try:
        open_form(admin_client, url("task_run", name="dump"))()
    finally:
        signals.before_task_publish.disconnect(stamp)
    (message,) = stage.messages()
    assert (message.headers["tenant"], message.headers["ignore_result"]) == ("acme", False)


def test_run_now_keeps_the_headers_of_the_tasks_route(stage, admin_client):
    stage.task("dump")
    stage.app.conf.task_routes = {"dump": {"headers": {"region": "eu"}}}
    stage.app.amqp.flush_routes()
    vars(stage.app.amqp).pop("router", None)
    open_form(admin_client, url("task_run", name="dump"))()
    assert [message.headers["region"] for message in stage.messages()] == ["eu"]


@pytest.mark.parametrize(("silent", "level"), [("broker", "warning"), ("backend", "success")])
def test_run_now_answers_although_the_send_hangs(stage, admin_client, monkeypatch, silent, level):
    stage.task("dump")
    answer = threading.Event()
    hangs = (
        (Producer, "publish") if silent == "broker" else (type(stage.app.backend), "on_task_call")
    )
    monkeypatch.setattr(*hangs, lambda *_, **__: answer.wait(20))
    submit, began = open_form(admin_client, url("task_run", name="dump")), time.monotonic()
    (said,) = submit().context["messages"]
    answer.set()
    assert time.monotonic() - began < 5
    assert (said.level_tag, done()) == (level, 1)
