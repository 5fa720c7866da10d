"""Stories of schedules, under a real beat."""

import json

from tests.e2e.steps import DAY, drain_queue, lease_held, wait_for_streak, wait_until_ok


def edit(name, fields):
    from django_celery_beat.models import PeriodicTask

    row = PeriodicTask.objects.get(name=name)
    for field, value in fields.items():
        setattr(row, field, value)
    row.save()


def recreate_all():
    from django_celery_beat.models import PeriodicTask

    rows = list(PeriodicTask.objects.values("name", "task", "args", "interval_id"))
    PeriodicTask.objects.filter(interval__isnull=False).delete()
    for row in rows:
        if row["interval_id"]:
            PeriodicTask.objects.create(**row)


def unguarded_tasks():
    from maintenance.store import schedules

    return schedules.unguarded_tasks()


def wait_for(site, task, state):
    site.wait_until(lambda: site.task_status(task)["state"] == state, f"{task} to be {state}")


def dumped(site):
    return [run["database"] for run in site.witness.events("start", task="dump")]


def test_a_parked_tick_outlives_a_deploy_and_runs_once_as_edited(site):
    site.worker()
    site.schedule("dump", every=DAY, args=["orders"])
    with lease_held(site):
        site.beat()
        since = wait_for_streak(site, "dump")["deferred_since"]
        site.call(recreate_all)
        site.call(edit, "dump", {"args": json.dumps(["users"])})
        assert wait_for_streak(site, "dump", count=2)["deferred_since"] == since

    wait_until_ok(site, "dump")
    drain_queue(site)
    assert dumped(site) == ["users"]
    assert site.call(unguarded_tasks) & {"dump", "double"} == {"double"}


def test_a_tick_missed_while_beat_was_down_outlives_a_deploy_until_the_job_runs(site):
    site.worker()
    site.schedule("dump", every=DAY, args=["orders"])
    wait_for(site, "dump", "overdue")
    site.call(recreate_all)
    # Beat now counts a whole day from the new row, and sends only the other schedule.
    site.schedule("dump", every=DAY, name="users", args=["users"])
    site.beat()
    site.wait_for_event("start", database="users")
    assert site.task_status("dump")["state"] == "overdue"

    site.send("dump", ["orders"])
    wait_until_ok(site, "dump")
    assert dumped(site) == ["users", "orders"]


def test_one_schedules_failure_shows_beside_anothers_success_until_it_is_corrected(site):
    site.worker()
    site.schedule("dump", every=0.5, name="good", args=["orders"])
    site.schedule("dump", every=0.5, name="bad", args=["missing"])
    site.beat()
    site.wait_for_event("start", database="missing", count=2)
    site.call(edit, "bad", {"enabled": False})
    site.wait_for_event("start", database="orders", count=dumped(site).count("orders") + 2)
    wait_for(site, "dump", "failing")

    site.call(edit, "bad", {"args": json.dumps(["users"]), "enabled": True})
    site.wait_for_event("start", database="users")
    wait_until_ok(site, "dump")
