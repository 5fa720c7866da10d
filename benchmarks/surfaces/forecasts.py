"""Sites of 200 schedules on 20 leases, on which to time the forecast and the pages that use it."""

import io
import json
import random
import secrets
import time

from django.core.management import call_command

from benchmarks import by_hand
from benchmarks.seeding import SHARED_LEASE, analyze
from benchmarks.surfaces.catalogue import WAITING_TASK

_LEASES = [SHARED_LEASE, *(f"lease-{number}" for number in range(1, 20))]
#: By task. The first two share the lease that the pages are about.
LEASE_OF = {f"task-{number:04}": _LEASES[number // 10] for number in range(200)}
_FREQUENT_TASK = "task-0001"
_COPIES_AT_ONCE = 2000
SURFACES = ("`forecast`", "`why`", "Admin: one task", "Admin: one lease, day")
#: By title: whether a schedule fires every second, and how many calls are parked.
VARIANTS = {
    "200 schedules": (False, 3),
    "And one every second": (True, 3),
    "And 100,000 parked calls": (False, 100_000),
}


def populate(site, every_second, parked):
    site.call(add_schedules_and_history, every_second)
    site.call(by_hand.take, SHARED_LEASE)
    site.call(by_hand.park, [WAITING_TASK] * 3)
    for start in range(3, parked, _COPIES_AT_ONCE):
        site.call(copy_last_parked, start, min(start + _COPIES_AT_ONCE, parked))
    site.call(analyze)


def add_schedules_and_history(every_second):
    """On each lease: two every 5 min, two every 15, three hourly and three nightly."""
    from django_celery_beat.models import CrontabSchedule, IntervalSchedule, PeriodicTask

    from maintenance.beat import tracking
    from maintenance.models import Run, ScheduleState
    from maintenance.rules import jobs

    choose, holds, rows = random.Random(0), {}, []
    for number, task in enumerate(LEASE_OF):
        minute, hour, usual = [
            *[("*/5", "*", 10)] * 2,
            *[("*/15", "*", 30)] * 2,
            *[(choose.choice([0, 0, 20, 40]), "*", 120)] * 3,
            *[(0, choose.randrange(6), 900)] * 3,
        ][number % 10]
        timing = {"crontab": CrontabSchedule.objects.create(minute=minute, hour=hour)}
        if every_second and task == _FREQUENT_TASK:
            timing = {"interval": IntervalSchedule.objects.create(every=1, period="seconds")}
            usual = 0.2
        rows.append(PeriodicTask(name=task, task=task, **timing))
        holds[task] = usual * choose.uniform(0.5, 1.5)
    PeriodicTask.objects.bulk_create(rows)
    tracking.reconcile()

    known = [*ScheduleState.objects.values_list("task", "job_id")]
    holder = f"holder of {SHARED_LEASE}"
    holds[holder] = 3600
    known += [(task, jobs.of_leases(task, (SHARED_LEASE,)).id) for task in (WAITING_TASK, holder)]
    now = time.time()
    Run.objects.bulk_create(
        Run(
            task=task,
            job_id=job_id,
            lease=LEASE_OF.get(task, SHARED_LEASE),
            first=True,
            call_id=f"{secrets.token_hex(16)}:0",
            fence=0,
            pid=1,
            arrived_at=now - hours * 3600,
            waiting_since=now - hours * 3600,
            started_at=now - hours * 3600,
            ended_at=now - hours * 3600 + holds[task],
            result="succeeded",
        )
        for task, job_id in known
        for hours in range(2, 52)
    )


def copy_last_parked(start, stop):
    from maintenance.models import Call, Deferral

    last = Call.objects.filter(stage="behind").values().latest("position")
    copies = (
        Call(**last | {"id": f"copy{n}:0", "position": last["position"] + n * 1e-6})
        for n in range(start, stop)
    )
    Call.objects.bulk_create(copies, batch_size=400)
    Deferral.objects.update(waiting=stop)


def leases_played_to_the_end():
    out = io.StringIO()
    call_command("maintenance", "forecast", "--format=json", stdout=out)
    forecast = json.loads(out.getvalue())
    return sum(lease["played_until"] == forecast["until"] for lease in forecast["leases"])
