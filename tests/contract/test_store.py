"""What the store guarantees to the code above it, and to a release that runs beside it."""

import json
from functools import partial

import pytest

from maintenance import models
from maintenance.rules.options import Options
from maintenance.rules.spec import Spec
from maintenance.rules.stages import Running
from maintenance.store import database, registry
from maintenance.store.transactions import decide
from tests.operator.command_tools import maintenance

from .stage import state


def with_a_new_field(text):
    return json.dumps({**json.loads(text), "from_a_newer_release": {"any": ["shape"]}})


def test_fields_from_a_newer_release_are_skipped(stage):
    holding = stage.start(stage.task("holder"))
    call = stage.call(stage.task("sync"))
    registry.register([Spec("elsewhere", Options())])
    for model, field in (
        (models.Task, "spec"),
        (models.Call, "options"),
        (models.Message, "metadata"),
    ):
        for key, text in model.objects.values_list("pk", field):
            model.objects.filter(pk=key).update(**{field: with_a_new_field(text)})

    assert [state(name) for name in ("holder", "sync", "elsewhere")] == [
        "running",
        "waiting",
        "new",
    ]
    assert [maintenance(name).code for name in ("status", "report", "check")] == [0, 0, 0]
    holding.end()
    stage.work()
    assert call.get() == "sync done"


def test_an_illegal_transition_is_refused_and_stores_nothing(stage):
    stage.start(stage.task("holder"))
    stage.call(stage.task("sync"))
    waiter = models.Call.objects.get(task="sync")

    def jump_the_queue(tx):
        tx.session.write("DELETE FROM maintenance_deferral")
        tx.decision.calls.move(tx.decision.calls.get(waiter.id), Running(9, "", 0, "", 0, 0))

    with pytest.raises(AssertionError, match="cannot go from ready to running"):
        decide(jump_the_queue)
    assert models.Call.objects.get(task="sync").stage == "ready"
    assert models.Deferral.objects.count() == 1


def test_queued_writes_are_sent_when_the_work_returns_and_not_when_it_raises(transactional_db):
    def add(session, name):
        session.insert("maintenance_periodicstep", [{"name": name, "due_at": 0}])

    with database.main.kept_open():
        with pytest.raises(ZeroDivisionError):
            database.main.run(lambda session: (add(session, "failed"), 1 / 0))
        database.main.run(lambda session: add(session, "returned"))
        assert [step.name for step in models.PeriodicStep.objects.all()] == ["returned"]


def test_values_are_stored_exactly_whatever_they_look_like(transactional_db, monkeypatch):
    monkeypatch.setattr(database.main, "keep_open", True)  # so that statements are prepared
    texts = ["100%", "%s", "%%", "%(a)s", "$1", "it's; --", "\\", "\\'", "é😀", ""]
    sql = "SELECT value FROM maintenance_cursor WHERE cursor_key = %s AND value LIKE '%%'"

    def round_trip(text, session):
        rows = [{"cursor_key": "key", "value": text, "stored_at": -1.5}]
        session.upsert("maintenance_cursor", "cursor_key", rows, ["value"])
        return session.select(sql, "key")[0][0]

    raw = bytes(range(256))
    try:
        assert [database.main.run(partial(round_trip, text)) for text in texts * 2] == texts * 2
        as_body = "SELECT body FROM maintenance_message UNION ALL SELECT %s"
        assert bytes(database.main.run(lambda session: session.select(as_body, raw))[0][0]) == raw
    finally:
        database.main.close()
