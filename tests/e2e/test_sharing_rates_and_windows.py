import time
from datetime import datetime

from django.db import connection

from maintenance.models import Run

from .steps import send_deferred


def starts():
    return sorted(Run.objects.values_list("started_at", flat=True))


def move_clock_on_to(moment):
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE IF NOT EXISTS clock_offset (seconds INTEGER)")
        seconds = int(datetime.fromisoformat(moment).timestamp() - time.time())
        cursor.execute("INSERT INTO clock_offset VALUES (%s)", [seconds])


def test_shared_runs_overlap_and_the_plain_one_goes_before_those_that_came_later(new_site):
    site = new_site("tests.e2e.sharing_tasks")
    site.worker(concurrency=3)
    for _ in range(2):
        site.send("reader", ["read"])
    site.wait_for_event("start", task="reader", count=2)
    send_deferred(site, "dump")
    late = send_deferred(site, "reader", ["read"])

    site.open_gate("read")

    site.wait_for_state(late, "SUCCESS")
    assert [f"{entry['task']} {entry['event']}" for entry in site.witness.events()] == [
        *["reader start"] * 2,
        *["reader end"] * 2,
        "dump start",
        "reader start",
        "reader end",
    ]


def test_two_workers_keep_to_one_rate(new_site):
    site = new_site("tests.e2e.sharing_tasks", settings={"MAINTENANCE": {"RATES": {"api": "4/s"}}})
    for worker in [site.worker(pool="solo", wait=False) for _ in range(2)]:
        worker.wait_for_log("ready.")
    for call in [site.send("fetch") for _ in range(12)]:
        site.wait_for_state(call, "SUCCESS")
    moments = site.call(starts)
    assert len(moments) == 12
    assert min(b - a for a, b in zip(moments, moments[4:], strict=False)) >= 1 - 1e-6


def test_a_night_job_steps_aside_at_dawn_and_resumes_the_next_night(new_site):
    site = new_site("tests.e2e.night_tasks")
    site.call(move_clock_on_to, "2040-01-10T04:00Z")
    site.worker(pool="solo")
    call = site.send("reindex")
    site.wait_for_event("unit", count=2)

    site.call(move_clock_on_to, "2040-01-10T05:01Z")
    site.wait_for_state(call, "DEFERRED")
    assert site.task_status("reindex")["reason"] == "outside-window"
    by_dawn = len(site.witness.events("unit"))

    site.call(move_clock_on_to, "2040-01-10T22:01Z")
    site.wait_for_event("unit", number=by_dawn)
    site.open_gate("indexed")
    units = site.result(call)
    assert [unit["number"] for unit in site.witness.events("unit")] == list(range(units))
