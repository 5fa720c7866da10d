import socket

import pytest
from django.db import connection

from maintenance.models import Action
from maintenance.status.current import read_status
from tests.contract.stage import state, streak

from .admin_pages import open_form, rows, staff, url, words

PERMISSIONS = {
    "task_run": "run_task",
    "task_pause": "pause_task",
    "task_pause_all": "pause_task",
    "lease_pause": "pause_task",
    "task_resume": "resume_task",
    "task_resume_all": "resume_task",
    "lease_resume": "resume_task",
    "lease_release": "release_lease",
    "task_forget": "forget_task",
    "task_clear": "clear_alarm",
    "task_cancel": "cancel_call",
}


@pytest.fixture(autouse=True)
def atomic_requests(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)


def confirm(client, address, **fields):
    return open_form(client, address, **fields)()


def record():
    return list(Action.objects.order_by("id").values_list("verb", "name", "actor", "reason"))


def schedule(**fields):
    beat = pytest.importorskip("django_celery_beat.models")
    interval = beat.IntervalSchedule.objects.create(every=1, period="days")
    return beat.PeriodicTask.objects.create(
        name="nightly", task="dump", interval=interval, **fields
    )


@pytest.mark.parametrize(("page", "needed"), PERMISSIONS.items())
def test_each_action_needs_its_own_permission(stage, client, page, needed):
    stage.task("heavy")
    address = url(page, name="heavy", call="gone")
    staff(client, "view_task", *set(PERMISSIONS.values()) - {needed})
    assert client.get(address).status_code == 403
    assert confirm(client, address, length="1h").status_code == 403
    assert record() == []
    assert staff(client, "view_task", needed).get(address, follow=True).status_code == 200


def test_view_only_staff_are_offered_no_action(stage, client):
    stage.start(stage.task("sync"))
    page = words(staff(client, "view_task").get(url("task_detail", name="sync")))
    assert "sync running" in page
    assert not any(
        offer in page for offer in ("Run now", "Pause", "Forget", "Stop", "Force release")
    )


@pytest.mark.parametrize(
    ("page", "name"), [("task_{}", "sync"), ("lease_{}", "heavy"), ("task_{}_all", "")]
)
def test_pause_holds_a_call_back_and_resume_wakes_it(stage, admin_client, page, name):
    sync = stage.task("sync")
    paused = confirm(admin_client, url(page.format("pause"), name=name), length="2h30m")
    assert "for 2 h 30 min" in words(paused)
    stage.call(sync)
    assert (state("sync"), stage.runs) == ("paused", [])

    confirm(admin_client, url(page.format("resume"), name=name))
    stage.work()
    assert stage.runs == ["sync"]
    assert record() == [(verb, name, "admin", "Night Deploy") for verb in ("pause", "resume")]
    (row,) = rows(admin_client.get(url("action_changelist", q="nIGHT", action="pause")))
    assert row.endswith("for 2 h 30 min Night Deploy")


@pytest.mark.parametrize(
    "fields",
    [{"length": "soon"}, {"length": "0"}, {"length": "nan"}, {"length": "1h", "reason": " "}],
)
def test_wrong_pause_form_changes_nothing(stage, admin_client, fields):
    assert "errorlist" in confirm(admin_client, url("task_pause_all"), **fields).text
    assert (read_status().pauses, record()) == ([], [])


def test_force_release_names_its_hold_and_hands_the_lease_on(stage, admin_client):
    fence = stage.start(stage.task("sync")).hold.fence
    stage.call(stage.task("backup"))
    address = url("lease_release", name="heavy", fence=fence)
    page = words(admin_client.get(address))
    assert f"This ends hold {fence}" in page
    assert "The work may still be running" in page
    assert record() == []

    confirm(admin_client, address)
    stage.work()
    assert stage.runs == ["sync", "backup"]
    assert record() == [("release", "heavy", "admin", "Night Deploy")]


def test_force_release_refuses_when_the_holder_has_changed(stage, admin_client):
    first = stage.start(stage.task("sync"))
    address = url("lease_release", name="heavy", fence=first.hold.fence)
    first.end()
    stage.start(stage.task("backup"))
    assert "Nothing was released" in words(confirm(admin_client, address))
    assert (state("backup"), record()) == ("running", [])


def test_forget_drops_the_streak_and_the_waiting_calls(stage, admin_client):
    stage.start(stage.task("sync"))
    call = stage.call(stage.task("old"))
    address = url("task_forget", name="old")
    assert "drops 1 waiting call" in words(admin_client.get(address))
    confirm(admin_client, address)
    assert (streak("old"), call.state) == (None, "REVOKED")
    assert record() == [("forget", "old", "admin", "Night Deploy")]


def test_run_now_sends_the_task(stage, admin_client):
    stage.task("dump")
    confirm(admin_client, url("task_run", name="dump"))
    stage.work()
    assert stage.runs == ["dump"]
    assert record() == [("run", "dump", "admin", "Night Deploy")]


def test_run_now_copies_a_schedule_but_is_no_tick_and_shows_no_argument(stage, admin_client):
    stage.task("dump", lambda password, *, full: (password, full))
    queue, address = f"{stage.queue}-slow", url("task_run", name="dump")
    headers = '{"tenant": "a", "periodic_task_name": "nightly"}'
    nightly = schedule(args='["hunter2"]', kwargs='{"full": true}', queue=queue, headers=headers)
    pages = [admin_client.get(address), confirm(admin_client, address, schedule=nightly.pk)]

    (message,) = stage.messages(queue)
    assert message.decode()[:2] == [["hunter2"], {"full": True}]
    assert message.headers["tenant"] == "a"
    assert "periodic_task_name" not in message.headers
    shown = [*(page.text for page in pages), str(message.headers), Action.objects.get().detail]
    assert not any("hunter2" in text for text in shown)


@pytest.mark.parametrize(
    ("args", "refusal"),
    [(None, "needs arguments"), ("[]", "do not fit"), ("[hunter2", "cannot be read")],
)
def test_run_now_refuses_a_call_that_could_only_fail(stage, admin_client, args, refusal):
    stage.task("dump", lambda password: None)
    fields = {"schedule": schedule(args=args).pk} if args else {}
    assert refusal in words(confirm(admin_client, url("task_run", name="dump"), **fields))
    assert (stage.messages(), record()) == ([], [])


def test_run_now_says_that_the_broker_is_down(stage, admin_client):
    stage.task("dump")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        stage.app.conf.broker_url = f"redis://:hunter2@127.0.0.1:{unanswered.getsockname()[1]}"
        page = words(confirm(admin_client, url("task_run", name="dump")))
    assert "The broker cannot be reached" in page
    assert "hunter2" not in page
    assert record() == []


def test_a_mistyped_lease_cannot_be_paused(stage, admin_client):
    stage.task("backup")
    page = confirm(admin_client, url("lease_pause", name="hevy"), length="1h")
    assert ("Did you mean 'heavy'?" in words(page), read_status().pauses) == (True, [])
