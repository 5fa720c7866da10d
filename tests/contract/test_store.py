"""What the store guarantees to the code above it, and to a release that runs beside it."""

import json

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
