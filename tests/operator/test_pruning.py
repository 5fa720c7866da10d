import pytest

from maintenance.alerts import outbox, review
from maintenance.models import (
    Action,
    Alarm,
    Call,
    Cursor,
    Notice,
    PastStreak,
    Pause,
    Run,
    ScheduleState,
)
from maintenance.operations import actions
from maintenance.rules.records import Scope
from maintenance.store import pruning
from maintenance.store.auditing import Operator
from tests.contract.stage import state

from .watched import now

DAY = 86400
OPERATOR = Operator("operator", "")


def counts(*models):
    pruning.prune()
    return [model.objects.count() for model in models]


def test_history_goes_after_keep_history_and_the_state_stays(stage):
    history = (Run, PastStreak, Action, Pause, ScheduleState)
    actions.pause(Scope.ALL, "", 60, OPERATOR)
    stage.tick(stage.task("backup"))
    stage.pass_time(61)
    stage.work()
    stage.call(stage.task("fragile", lambda: 1 / 0))
    stage.pass_time(89 * DAY)
    assert counts(*history) == [2, 1, 1, 1, 1]
    stage.pass_time(2 * DAY)
    assert counts(*history) == [0, 0, 0, 0, 0]
    assert (state("backup"), state("fragile")) == ("ok", "failing")


def test_a_short_setting_keeps_what_recognises_a_redelivery(stage, settings):
    settings.MAINTENANCE = {"KEEP_HISTORY": 60}
    stage.task("backup").delay()
    message = stage.messages()
    stage.execute(message)
    stage.pass_time(3600)
    assert counts(Run) == [1]
    stage.execute(message)
    assert stage.runs == ["backup"]


def test_what_a_waiting_call_needs_stays(stage, settings):
    settings.MAINTENANCE = {"KEEP_HISTORY": 60}
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup", max_wait=3 * DAY))
    actions.pause(Scope.TASK, "backup", 2 * DAY, OPERATOR)
    waiting = Call.objects.get(task="backup").id.partition(":")[0]
    for job in (waiting, "0" * 32):
        Cursor.objects.create(cursor_key=job, value="1", stored_at=now())
    stage.pass_time(4 * DAY)
    assert counts(Pause, Cursor) == [1, 1]
    assert (Cursor.objects.get().cursor_key, state("backup")) == (waiting, "waiting")


@pytest.mark.parametrize(("seconds", "left"), [(0, 16), (60, 1)])
def test_a_pass_deletes_batches_until_its_time_is_up(stage, monkeypatch, seconds, left):
    monkeypatch.setattr(pruning, "BATCH", 10)
    monkeypatch.setattr(pruning, "_SECONDS_PER_PASS", seconds)
    Action.objects.bulk_create(Action(done_at=at, verb="pause") for at in [*range(25), now()])
    assert counts(Action) == [left]


def test_ended_alarms_and_undeliverable_notices_go_but_an_open_alarm_stays(stage, settings):
    settings.MAINTENANCE = {"NOTIFY": "admins"}
    settings.EMAIL_BACKEND = "no.such.Backend"
    tasks = [stage.task(name, lambda divisor: 1 / divisor) for name in ("broken", "mended")]
    for task, divisor in [(tasks[0], 0), (tasks[1], 0), (tasks[1], 1)]:
        stage.call(task, divisor)
        review.review()
        outbox.finish()
    assert counts(Alarm, Notice) == [2, 3]
    stage.pass_time(DAY)
    assert counts(Alarm, Notice) == [1, 3]
    stage.pass_time(99 * DAY)
    assert counts(Alarm, Notice) == [1, 0]
    assert Alarm.objects.get().task == "broken"
