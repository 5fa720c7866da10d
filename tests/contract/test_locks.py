"""A decision locks only what it is connected to."""

import threading
from contextlib import contextmanager

import pytest
from django.db import connection

from maintenance.store import database, locks
from maintenance.store.locks import Locks, Reach


@contextmanager
def locked(reach, leases):
    """As by another process, in the middle of its decision."""
    if connection.vendor == "sqlite":
        pytest.skip("It has one writer at a time.")
    session = database.connect(lasting=False)
    try:
        with session.transaction():
            assert Locks(session, reach, leases).counter() is not None
            yield
            session.select("SELECT 1")  # fails if the server had to end this transaction
    finally:
        session.close()


def test_a_free_lease_is_taken_while_another_is_contended(stage):
    report = stage.task("report", lease="light")
    stage.call(report)
    with locked(Reach.QUEUE, ["heavy"]):
        assert stage.call(report).state == "SUCCESS"


def test_a_decision_that_finds_a_further_lock_taken_waits_for_it(stage, monkeypatch):
    holder = stage.start(stage.task("sync", lease="a"))
    wide = stage.call(stage.task("wide", lease=["a", "b"]))
    widened, init = threading.Event(), Locks.__init__

    def note_reach(self, session, reach, leases):
        init(self, session, reach, leases)
        if reach == Reach.EVERYTHING:
            widened.set()

    monkeypatch.setattr(locks.Locks, "__init__", note_reach)
    with locked(Reach.LEASES, ["b"]):
        holder.may_end.set()
        assert widened.wait(30)
    holder.end()
    stage.work()
    assert wide.state == "SUCCESS"
