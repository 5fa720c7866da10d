"""Steps that many end-to-end tests share."""

import uuid
from contextlib import contextmanager

TASKS = "tests.e2e.tasks"
DAY = 24 * 60 * 60


@contextmanager
def lease_held(site, **options):
    """Keep a run of `blocker` in possession of the lease during the block."""
    gate = uuid.uuid4().hex
    call = site.send("blocker", [gate], **options)
    try:
        site.wait_for_event("start", id=call)
        yield
    finally:
        site.open_gate(gate)
    site.wait_for_state(call, "SUCCESS")


def send_deferred(site, *args, **options):
    call = site.send(*args, **options)
    site.wait_for_state(call, "DEFERRED")
    return call


def wait_for_streak(site, task, count=1):
    def reached():
        streak = site.streaks().get(task)
        return streak if streak and streak["count"] >= count else None

    return site.wait_until(reached, f"{count} deferrals of {task}")


def wait_until_ok(site, task):
    """Wait until the task has succeeded, and no call of it runs or waits."""
    site.wait_until(lambda: site.task_status(task)["state"] == "ok", f"{task} to be ok")


def drain_queue(site):
    """Wait until a worker with one free slot has dealt with everything sent so far."""
    assert site.result(site.send("double", [1])) == 2
