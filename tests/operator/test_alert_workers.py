"""Alerts from real workers and beat."""

from maintenance.models import Notice, PeriodicStep
from tests.harness import wait_until

from .watched import SECRET

TASKS = "tests.operator.alerting_tasks"


def review_twice_more():
    step = PeriodicStep.objects.filter(name="alerts")
    for _ in range(3):  # the third is won only after the second has begun
        step.update(due_at=0)
        wait_until(step.filter(due_at__gt=0).exists, "the step")


def outbox_is_empty():
    return not Notice.objects.exists()


def alerts(site):
    return [(e["name"], e["change"]) for e in site.witness.events("alert")]


def test_two_workers_with_every_slot_busy_alert_once(new_site, hook):
    site = new_site(TASKS, settings={"MAINTENANCE": {"NOTIFY": hook.url}})
    workers = [
        site.worker(concurrency=1, queues=["default"]),
        site.worker(concurrency=1, queues=["other"]),
    ]
    site.send("sync")
    site.wait_for_event("start", task="sync")
    other = {"queue": site.queue("other")}
    call = site.send("backup", **other)
    site.wait_for_state(call, "DEFERRED")
    site.send("busy", **other)
    site.wait_for_event("start", task="busy")

    site.wait_until(lambda: hook.received, "the alert")
    site.call(review_twice_more)
    assert "`heavy` is held by sync" in hook.received[0]["message"]
    site.open_gate("busy")
    site.open_gate("sync")
    site.wait_until(lambda: len(hook.received) == 2, "the recovery")
    site.call(review_twice_more)
    site.wait_until(lambda: site.call(outbox_is_empty), "an empty outbox")

    assert hook.titles == ["backup is starved", "backup has recovered"]
    assert alerts(site) == [("backup", "raised"), ("backup", "recovered")]
    logs = "".join(worker.log for worker in workers)
    assert logs.count("backup starved for") == 1
    assert SECRET not in logs


def test_hanging_receivers_and_targets_delay_no_lease_fork_or_shutdown(new_site, hook):
    site = new_site(TASKS, settings={"MAINTENANCE": {"NOTIFY": hook.url}})
    hook.may_answer.clear()
    site.open_gate("receivers hang")
    worker = site.worker(args=["--max-tasks-per-child=1"])
    site.send("sync")
    site.wait_for_event("start", task="sync")
    call = site.send("backup")
    site.wait_until(lambda: hook.attempts and alerts(site), "both to hang")

    site.open_gate("sync")
    site.result(call)
    for _ in range(3):
        site.result(site.send("backup"))
    site.wait_for_event("alert", change="recovered")
    assert len({start["pid"] for start in site.witness.events("start", task="backup")}) == 4
    assert (hook.attempts, hook.received) == (1, [])
    assert worker.stop() == 0


def test_live_beat_with_a_dead_worker_is_overdue_and_cron_can_say_so(new_site, hook):
    settings = {"MAINTENANCE": {"NOTIFY": hook.url}, "CELERY_BEAT_SYNC_EVERY": 1}
    site = new_site(TASKS, settings=settings)
    worker = site.worker(settings={"MAINTENANCE": {}})
    site.schedule("backup", every=0.5)
    beat = site.beat()
    site.wait_for_event("start", task="backup", count=2)
    site.wait_until(lambda: site.task_status("backup")["state"] == "ok", "a healthy task")

    worker.stop()
    site.wait_until(lambda: site.task_status("backup")["state"] == "overdue", "overdue")
    sent = beat.log.count("Sending due task")
    site.wait_until(lambda: beat.log.count("Sending due task") > sent + 2, "more ticks")
    site.manage("maintenance", "sweep")
    assert hook.titles == ["backup is overdue"]

    site.worker()
    site.wait_until(lambda: len(hook.received) == 2, "the recovery")
    assert hook.titles[1] == "backup has recovered"


def test_one_of_two_schedules_fails_until_it_is_run_by_hand(new_site, hook):
    site = new_site(TASKS, settings={"MAINTENANCE": {"NOTIFY": hook.url}})
    site.schedule("dump", every=86400, name="orders", args=["secret-a"])
    site.schedule("dump", every=0.5, name="users", args=["secret-b"])
    site.worker(concurrency=1)
    site.beat()
    site.wait_until(lambda: hook.received, "the alert")
    successes = len(site.witness.events("dump", database="secret-b"))
    site.wait_for_event("dump", database="secret-b", count=successes + 2)
    assert (site.task_status("dump")["state"], site.task_status("dump")["job"]) == (
        "failing",
        "orders",
    )

    site.open_gate("repaired")
    site.send("dump", ["secret-a"])
    site.wait_until(lambda: len(hook.received) == 2, "the recovery")
    assert hook.titles == ["dump is failing: orders", "dump has recovered: orders"]
    assert "secret" not in repr(hook.received)
