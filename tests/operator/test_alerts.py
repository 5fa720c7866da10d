import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes

import pytest
from django.core import mail
from django.core.management import call_command
from django.db import connections

from maintenance.alerts import outbox, review
from maintenance.exceptions import StoreUnavailableError
from maintenance.models import Alarm, Notice
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.signals import task_alert
from maintenance.store import database
from maintenance.store.auditing import Operator
from maintenance.sweeper import periodic
from tests.contract.stage import table_away
from tests.harness import wait_until

from .watched import SECRET, serving_hook

OPERATOR = Operator("operator", "")
pytestmark = pytest.mark.usefixtures("admins")


def sweep():
    call_command("maintenance", "sweep", verbosity=0)


def subjects():
    return [message.subject for message in mail.outbox]


def told(alerts):
    return [(alert.task_name, alert.change, alert.state) for alert in alerts]


def fragile(stage, name="backup", **options):
    """A function that runs the task, failing or not."""

    def body(fails):
        if fails:
            raise OSError(SECRET)

    task = stage.task(name, body, **options)
    return lambda *, fails: stage.call(task, fails)


def test_one_alert_when_a_task_starves_and_one_when_it_recovers(stage, alerts, caplog):
    caplog.set_level(logging.INFO, "maintenance")
    holder = stage.start(stage.task("sync", max_hold=10**6))
    stage.call(stage.task("backup", max_wait=600), SECRET)
    sweep()
    assert alerts == []

    stage.pass_time(7800)
    sweep()
    sweep()
    assert told(alerts) == [("backup", "raised", "starved")]
    assert alerts[0].message.startswith("backup starved for 2 h 10 min (limit 10 min). ")
    assert "`heavy` is held by sync" in alerts[0].message

    holder.end()
    stage.work()
    sweep()
    sweep()
    assert told(alerts)[1:] == [("backup", "recovered", "ok")]
    assert alerts[1].since == alerts[0].at
    assert subjects() == ["backup is starved", "backup has recovered"]
    assert [m.body.splitlines()[0] for m in mail.outbox] == [alert.message for alert in alerts]
    logged = [(r.levelname, r.alert) for r in caplog.records if hasattr(r, "alert")]
    assert logged == [("ERROR", alerts[0]), ("INFO", alerts[1])]
    assert SECRET not in repr(alerts)
    assert not Notice.objects.exists()


def test_without_notify_there_is_only_the_signal_and_the_log(stage, alerts, settings):
    settings.MAINTENANCE = {}
    fragile(stage)(fails=True)
    sweep()
    assert (told(alerts), mail.outbox) == ([("backup", "raised", "failing")], [])
    assert not Notice.objects.exists()


def test_sweepers_that_all_see_the_change_announce_it_once(stage, alerts, monkeypatch):
    together, read_status = threading.Barrier(6), review.read_status

    def read_in_step():
        status = read_status()
        together.wait(30)
        return status

    def sweeper(_):
        try:
            review.review()
        finally:
            connections.close_all()

    class OwnConnection(threading.local):
        """As separate processes have."""

        def __init__(self):
            self.own = database.Connection()

        def __getattr__(self, name):
            return getattr(self.own, name)

    run = fragile(stage)
    monkeypatch.setattr(review, "read_status", read_in_step)
    monkeypatch.setattr(database, "main", OwnConnection())
    for fails in (True, False):
        run(fails=fails)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(sweeper, range(6)))
        outbox.finish()
    assert [alert.change for alert in alerts] == ["raised", "recovered"]
    assert subjects() == ["backup is failing", "backup has recovered"]


def test_a_sweeper_that_stalled_announces_nothing_stale(stage, alerts, monkeypatch):
    run, read_status = fragile(stage), review.read_status

    def read_then_stall():
        stale = read_status()
        monkeypatch.setattr(review, "read_status", read_status)
        sweep()
        run(fails=False)
        sweep()
        return stale

    run(fails=True)
    monkeypatch.setattr(review, "read_status", read_then_stall)
    sweep()
    assert [alert.change for alert in alerts] == ["raised", "recovered"]


def test_an_alert_that_cannot_be_posted_is_not_counted_as_told(stage, alerts):
    fragile(stage)(fails=True)
    with table_away("maintenance_notice"), pytest.raises(StoreUnavailableError):
        review.review()
    assert not Alarm.objects.exists()
    sweep()
    assert (len(alerts), subjects()) == (1, ["backup is failing"])


def test_each_bad_state_is_announced_once_and_no_warning_after_a_crisis(stage, alerts):
    backup = stage.task("backup", max_hold=60, max_wait=600, stale_after=5000)
    holder = stage.start(backup)
    stage.call(backup)
    for seconds in (100, 600, 5000):
        stage.pass_time(seconds)
        sweep()
    holder.end(OSError())
    sweep()
    assert [(alert.change, alert.state, alert.severity) for alert in alerts] == [
        ("raised", "overrunning", 1),
        ("worsened", "starved", 2),
        ("worsened", "failing", 2),
    ]


def test_a_pause_alerts_only_once_work_has_waited_past_max_wait(stage, alerts):
    backup = stage.task("backup", max_wait=600)
    actions.pause(Scope.TASK, "backup", 7200, OPERATOR)
    stage.call(backup)
    sweep()
    assert alerts == []
    stage.pass_time(700)
    sweep()
    assert (told(alerts), alerts[0].severity) == ([("backup", "raised", "paused")], 1)


def test_a_flapping_task_does_not_flood(stage, alerts):
    run = fragile(stage)
    for minute in range(12):
        run(fails=minute % 2 == 0)
        sweep()
        stage.pass_time(60)
    assert [alert.change for alert in alerts] == ["raised", "recovered", "raised"]
    assert "It is flapping" in alerts[2].message
    stage.pass_time(600)
    sweep()
    assert subjects() == ["backup is failing", "backup has recovered"] * 2


@pytest.mark.parametrize("code_removed", [True, False])
def test_forgetting_a_task_ends_its_alert_at_once(stage, alerts, code_removed):
    run = fragile(stage)
    for fails in (True, False, True):
        run(fails=fails)
        sweep()
    if code_removed:
        del stage.app.tasks["backup"]
    actions.forget("backup", OPERATOR)
    sweep()
    sweep()
    assert told(alerts)[3:] == [("backup", "forgotten", "")]
    assert subjects()[3:] == ["backup was forgotten"]


def test_a_sweeper_without_the_code_does_not_take_a_task_for_forgotten(stage, alerts):
    fragile(stage)(fails=True)
    sweep()
    del stage.app.tasks["backup"]
    sweep()
    assert told(alerts) == [("backup", "raised", "failing")]


def test_an_unreadable_status_is_one_alert_and_nobody_recovers(stage, alerts):
    stage.call(stage.task("sync"))
    fragile(stage)(fails=True)
    sweep()
    with table_away("maintenance_jobstate"):
        for _ in range(2):
            review.review()
            outbox.finish()
    sweep()
    assert told(alerts)[1:] == [("", "raised", "unknown"), ("", "recovered", "ok")]
    assert subjects()[1:] == ["Task status cannot be read", "Task status can be read again"]


def test_a_task_whose_own_state_is_unknown_alerts(stage, alerts):
    stage.task("backup", max_wait=-1)
    sweep()
    assert told(alerts) == [("backup", "raised", "unknown")]
    assert "max_wait must be" in alerts[0].message


def test_many_alerts_at_once_are_one_message_but_each_a_signal(stage, alerts):
    for number in range(60):
        stage.task(f"job{number:02}", stale_after=60)
    sweep()
    stage.pass_time(100)
    sweep()
    assert (len(alerts), subjects()) == (60, ["60 alerts: 60 raised, 0 ended"])
    assert mail.outbox[0].body.startswith("Not shown: 10 other alerts.")
    assert mail.outbox[0].body.count(" overdue: ") == 50


def test_a_failed_target_is_retried_alone_and_in_order(stage, hook, settings, caplog):
    caplog.set_level(1)
    settings.MAINTENANCE = {"NOTIFY": [hook.url, "admins", hook.url]}
    hook.status = 500
    run = fragile(stage)
    run(fails=True)
    caplog.clear()  # Celery has logged the body's exception
    sweep()
    stored = repr(list(Notice.objects.values()))
    stage.pass_time(6)
    sweep()
    assert hook.attempts == 2
    stage.pass_time(-100)  # the back-off lasts, however slowly this test runs
    run(fails=False)
    sweep()
    assert hook.attempts == 2

    hook.status = 200
    stage.pass_time(111)
    sweep()
    sweep()
    assert hook.titles == subjects() == ["backup is failing", "backup has recovered"]
    assert [message["type"] for message in hook.received] == ["failure", "success"]
    assert "Could not deliver 1 alert to NOTIFY[" in caplog.text
    assert "backup is failing" in stored
    assert SECRET not in caplog.text + stored


def test_no_url_is_logged_when_it_is_wrong_or_nobody_listens(stage, settings, caplog):
    with serving_hook() as closed:
        settings.MAINTENANCE = {"NOTIFY": [closed.url, f"nosuch://{SECRET}/a"]}
    fragile(stage)(fails=True)
    caplog.set_level(1)
    caplog.clear()
    sweep()
    assert caplog.text.count("Could not deliver 1 alert") == 2
    assert {record.name for record in caplog.records} == {"maintenance"}
    assert SECRET not in caplog.text


def test_mail_that_fails_is_retried(stage, settings, caplog):
    backend, settings.EMAIL_BACKEND = settings.EMAIL_BACKEND, "no.such.Backend"
    fragile(stage)(fails=True)
    sweep()
    assert "NOTIFY[0] (ModuleNotFoundError); will try again in 5 s" in caplog.text
    settings.EMAIL_BACKEND = backend
    stage.pass_time(6)
    sweep()
    assert subjects() == ["backup is failing"]


def test_what_a_dead_sweeper_had_claimed_is_sent_by_another(stage, monkeypatch):
    fragile(stage)(fails=True)
    with monkeypatch.context() as dying:
        dying.setattr(outbox, "_Delivery", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            review.review()
    sweep()
    assert subjects() == []
    stage.pass_time(121)
    sweep()
    assert subjects() == ["backup is failing"]


def test_a_target_that_hangs_holds_up_no_other_and_is_not_sent_to_twice(stage, hook, settings):
    settings.MAINTENANCE = {"NOTIFY": [hook.url, "admins"]}
    hook.may_answer.clear()
    run = fragile(stage)

    def mailed(count):
        outbox.collect()
        review.review()
        return len(mail.outbox) == count and hook.attempts

    for count, fails in enumerate([True, False], 1):
        run(fails=fails)
        wait_until(lambda count=count: mailed(count), "the mail")
    assert (hook.attempts, hook.received) == (1, [])
    hook.may_answer.set()
    outbox.finish()
    sweep()
    assert hook.titles == subjects() == ["backup is failing", "backup has recovered"]


def test_a_delivery_that_never_answers_is_given_up_and_retried(stage, hook, settings, monkeypatch):
    settings.MAINTENANCE = {"NOTIFY": hook.url}
    hook.may_answer.clear()
    fragile(stage)(fails=True)
    review.review()
    wait_until(lambda: hook.attempts == 1, "the first attempt")
    monkeypatch.setattr(outbox, "PATIENCE_SECONDS", 0)
    outbox.collect()
    stage.pass_time(6)
    review.review()
    wait_until(lambda: hook.attempts == 2, "the second attempt")
    hook.may_answer.set()
    outbox.finish()
    assert not Notice.objects.exists()


def test_receivers_that_hang_or_raise_hold_up_no_other_alert(stage, alerts):
    may_return = threading.Event()

    def awkward(alert, **_):
        if alert.task_name == "a":
            raise RuntimeError
        may_return.wait(120)

    for name in "abc":
        fragile(stage, name)(fails=True)
    task_alert.connect(awkward)
    try:
        periodic.run_due({})
        wait_until(lambda: len(alerts) == 3 and "c is failing" in subjects(), "every alert")
    finally:
        may_return.set()
        task_alert.disconnect(awkward)
        outbox.finish()
    assert sorted(alert.task_name for alert in alerts) == ["a", "b", "c"]


def test_names_and_reasons_stay_text(stage, hook, settings):
    settings.MAINTENANCE = {"NOTIFY": ["admins", f"{hook.url}&format=html"]}
    name = "x\r\nBcc: else@example.com =?utf-8?q?hi?= <b>ü</b>"
    actions.pause(Scope.ALL, "", 7200, Operator("ops", "@everyone <!channel> <i>now</i>"))
    stage.call(stage.task(name, max_wait=1))
    stage.pass_time(10)
    sweep()
    sent = message_from_bytes(mail.outbox[0].message().as_bytes())
    assert (sent["Bcc"], mail.outbox[0].recipients()) == (None, ["ops@example.com"])
    assert subjects() == ["x__Bcc: else_example.com __utf-8_q_hi__ _b_ü_/b_ is paused"]
    assert mail.outbox[0].body.startswith(r"x\r\nBcc: else@example.com")
    markup = hook.received[0]["message"]
    assert "&lt;i&gt;now&lt;/i&gt;" in markup
    assert not any(live in markup for live in ("<b>", "@everyone", "&lt;!channel"))
