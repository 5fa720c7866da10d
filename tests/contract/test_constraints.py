"""A write that breaks a constraint is no outage, so it must not bounce the call for ever."""

import pytest

from maintenance.models import Message
from maintenance.store import database, transactions

from .stage import state


@pytest.fixture
def backup(stage):
    """A task whose calls have to be parked, on a connection that is not kept."""
    stage.start(stage.task("sync"))
    database.main.close()
    return stage.task("backup")


def collide(monkeypatch, times):
    """Write a parked call's message twice, in so many transactions."""
    store, left = transactions._store_message, iter(range(times))

    def store_twice(*arguments):
        store(*arguments)
        if next(left, None) is not None:
            store(*arguments)

    monkeypatch.setattr(transactions, "_store_message", store_twice)


def test_a_duplicate_key_that_passes_costs_nothing(stage, backup, monkeypatch):
    collide(monkeypatch, times=1)
    call = stage.call(backup)
    assert (call.info["reason"], Message.objects.count()) == ("lease-held", 1)


def test_a_duplicate_key_that_stays_fails_the_call_and_its_task(stage, backup, monkeypatch):
    collide(monkeypatch, times=100)
    call = stage.call(backup, "secret")
    assert (call.state, state("backup"), stage.messages()) == ("FAILURE", "failing", [])
    assert "The lease database refuses a value" in str(call.info)
    assert "secret" not in call.traceback
