"""A hand-over on PostgreSQL: its wake goes ahead of the disk, and its reads share round trips."""

import pytest
from django.db import connection

from maintenance.celery import messages
from maintenance.models import Call, Run
from maintenance.store import hand_overs
from maintenance.store.session import Session, Statement

pytestmark = pytest.mark.skipif(connection.vendor != "postgresql", reason="PostgreSQL only")

HASTY = Statement("SET LOCAL synchronous_commit = off")


@pytest.fixture
def steps(monkeypatch):
    """The commits and wakes so far, and each wait for the disk."""
    seen, send, wake, wait = [], Session._send, messages.send_again, hand_overs.is_on_disk

    def note_commit(session, cursor, queued):
        if Statement("COMMIT") in queued:
            seen.append("hasty commit" if HASTY in queued else "commit")
        return send(session, cursor, queued)

    monkeypatch.setattr(Session, "_send", note_commit)
    monkeypatch.setattr(messages, "send_again", lambda *a: (seen.append("wake"), wake(*a)))
    monkeypatch.setattr(
        hand_overs, "is_on_disk", lambda *a, **k: seen.append("wait") or wait(*a, **k)
    )
    return seen


@pytest.mark.parametrize("argument", ["small", "large" * 1000], ids=["small", "large"])
def test_only_a_release_with_a_wake_to_send_puts_off_its_wait(stage, steps, argument):
    holder = stage.start(stage.task("sync"))
    waiter = stage.call(stage.task("backup", lambda text: text), argument)
    assert set(steps) == {"commit"}
    steps.clear()

    holder.end()
    stage.work()
    assert steps == ["hasty commit", "wake", "wait", "commit", "commit"]
    assert waiter.result == argument


@pytest.mark.parametrize("wake_comes_early", [False, True])
def test_a_release_that_a_crash_undoes_is_made_again(stage, monkeypatch, wake_comes_early):
    holder = stage.start(stage.task("sync"))
    waiter = stage.call(stage.task("backup"))
    send, wake, undone, ran_early = Session._send, messages.send_again, [], []

    def undo_once(session, cursor, queued):
        if HASTY in queued and not undone:
            undone.append(queued[-1])
            queued[-1] = Statement("ROLLBACK")
        return send(session, cursor, queued)

    def deliver_first_wake(*arguments):
        wake(*arguments)
        if wake_comes_early and not ran_early:
            ran_early.append(False)
            stage.work()
            ran_early[0] = "backup" in stage.runs

    monkeypatch.setattr(Session, "_send", undo_once)
    monkeypatch.setattr(messages, "send_again", deliver_first_wake)
    holder.end()
    stage.work()

    assert (undone, any(ran_early)) == ([Statement("COMMIT")], False)
    assert (holder.result.state, waiter.state) == ("SUCCESS", "SUCCESS")
    runs = Run.objects.order_by("ended_at").values_list("task", "result")
    assert list(runs) == [("sync", "succeeded"), ("backup", "succeeded")]
    assert not Call.objects.exists()


def test_a_hand_over_between_tenants_reads_each_job_s_backlogs_together(stage, monkeypatch):
    holder = stage.start(stage.task("sync"))
    export = stage.task("export", lambda tenant: None, lease=["heavy", "tenant-{tenant}"])
    for tenant in "abcd" * 4:
        stage.call(export, tenant)
    holder.end()
    trips, send = [], Session._send

    def note_backlog_reads(session, cursor, queued):
        trips.append("backlog = %s" in queued[0].sql)
        return send(session, cursor, queued)

    monkeypatch.setattr(Session, "_send", note_backlog_reads)
    stage.execute(stage.messages())
    assert stage.runs == ["sync", "export"]
    assert sum(trips) == 2  # for the call that is granted, and for the one that moves up
