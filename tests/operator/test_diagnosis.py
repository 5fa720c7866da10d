import pytest

from maintenance.operations import actions
from maintenance.rules.options import Options
from maintenance.rules.records import Scope, Streak
from maintenance.rules.spec import Spec
from maintenance.rules.states import Facts, Finding, State, WaitingWork, findings
from maintenance.status.current import LeaseStatus, Status, TaskStatus, read_status
from maintenance.status.diagnosis import diagnose, summary
from tests.rules.examples import running

SUMMARIES = {
    State.UNKNOWN: "unknown: KeyError",
    State.STARVED: "starved for 20 min (limit 10 min)",
    State.OVERDUE: "overdue: no tick of `KeyError` arrived, due 20 min ago (limit 10 min)",
    State.FAILING: "failing: its last run raised KeyError 20 min ago",
    State.STALLED: "stalled: no checkpoint for 20 min (limit 10 min)",
    State.OVERRUNNING: "overrunning for 20 min (limit 10 min)",
    State.PAUSED: "paused, with work waiting for 20 min (limit 10 min)",
    State.RUNNING: "running for 20 min (limit 10 min)",
    State.WAITING: "waiting for 20 min (limit 10 min)",
    State.OK: "ok",
    State.NEW: "new: it has not succeeded yet",
}


@pytest.mark.parametrize("state", State)
def test_every_state_has_its_words(state):
    assert summary(Finding(state, 1200, 600, detail="KeyError")) == SUMMARIES[state]


def test_the_message_that_wakes_an_operator():
    now, heavy = 10**6, ("heavy",)
    since, taken = now - 130 * 60, now - 95 * 60
    holder = running(
        "reindex", heavy, taken, now + 56, host="worker-3", checkpoint_at=now - 80 * 60
    )
    streak = Streak(
        task="backup", opened_at=since, since=since, latest=now, reason="lease-held",
        blocked_by="reindex", costs={"sync": 35 * 60}, charged_from=taken,
    )  # fmt: skip
    options = Options(max_wait=600)
    spec, waits = Spec("backup", options, heavy, True), [WaitingWork(heavy, since, options, 1)]
    facts = Facts(spec, last_success_at=now - 26 * 3600, streak=streak, waits=waits)
    task = TaskStatus(facts, findings(facts, [], now))
    status = Status(now, [task], [LeaseStatus("heavy", 1, "held", [holder], [], 1, [])], [], {})
    assert " ".join(diagnose(status, task)) == (
        "backup starved for 2 h 10 min (limit 10 min). Last success 26 h ago. `heavy` is held by "
        "reindex on worker-3 for 95 min, heartbeat 4 s ago, no checkpoint for 80 min. "
        "Earlier blocker: sync, 35 min. Next: look at the holder, pid 0 on worker-3, id "
        f"{holder.id}. To stop it at its next checkpoint: `manage.py maintenance cancel "
        f"{holder.id}`. If it is hung, free the lease by force: `manage.py maintenance release "
        "--fence 1 heavy`."
    )


def why(name):
    status = read_status()
    return " ".join(diagnose(status, status.task(name)))


def test_a_pause_says_who_why_and_for_how_long(stage):
    actions.pause(Scope.LEASE, "heavy", 19830, actions.operator("ops", "release 4.2"))
    stage.call(stage.task("backup"))
    assert "`heavy` is paused by ops for another 5 h 30 min: release 4.2." in why("backup")


def test_a_queue_with_no_worker_and_the_tasks_ahead_are_named(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("orphan", max_wait=100))
    stage.call(stage.task("backup"))
    assert "Ahead of it for `heavy`: orphan." in why("backup")
    holder.end()
    stage.pass_time(6)
    assert "no worker has taken it" in why("orphan")
    assert "`heavy` is granted to it" in why("backup")


def test_a_failure_names_its_tenant_and_class_but_not_its_message(stage):
    def body(tenant):
        raise KeyError("s3cret")

    stage.call(stage.task("sync", body, lease="tenant-{tenant}"), 7)
    assert why("sync").startswith("sync failing: its last run raised KeyError")
    assert "This concerns `tenant-7`. No success on record. Next: " in why("sync")
    assert "s3cret" not in why("sync")
