"""Random sites under real beat: the worst waits that were forecast, against those that came."""

import io
import json
import time
from datetime import datetime, timedelta
from statistics import fmean, median

from django.core.management import call_command
from django.utils import timezone

from benchmarks.figures import column, progress, table
from benchmarks.forecast.plans import plan
from benchmarks.sites import new_site, require

#: Sites, and seconds: of history before the forecast, and of the forecast.
_SIZE, _QUICK_SIZE = (20, 90, 150), (3, 60, 20)
#: For the waits that cross the forecast's end to show in history.
_LINGER_SECONDS = 20
_THREADS_PER_SITE = 4


def measure(options):
    count, warm_up, length = _QUICK_SIZE if options.quick else _SIZE
    jobs = []
    for number in range(options.rounds or 1):
        jobs += _round(range(number * count, (number + 1) * count), warm_up, length)
    return {"warm_up": warm_up, "length": length, "jobs": jobs}


def _round(seeds, warm_up, length):
    """The sites have leases of their own, and share one database, one beat and one worker."""
    plans = {seed: plan(seed) for seed in seeds}
    slots = {lease: count for own in plans.values() for lease, count in own.slots.items()}
    with new_site(
        "benchmarks.forecast.tasks",
        apps=("django_celery_beat", "maintenance"),
        SEEDS=list(seeds),
        MAINTENANCE={"SLOTS": slots},
    ) as site:
        site.worker(pool="threads", concurrency=_THREADS_PER_SITE * len(plans))
        site.call(add_schedules, [job for own in plans.values() for job in own.jobs])
        site.beat()
        progress(f"{len(plans)} sites: {warm_up} s of history, then {length} s to compare")
        time.sleep(warm_up)
        forecast = site.call(ask, length)
        time.sleep(length + _LINGER_SECONDS)
        runs, waiting = site.call(read_history)

    now, until = (datetime.fromisoformat(forecast[key]).timestamp() for key in ("now", "until"))
    expected = {job["task"]: job for job in forecast["jobs"]}
    waits = [(task, since, start) for task, since, start, _ in runs if since] + waiting
    found = []
    for seed, own in plans.items():
        names = {job.name for job in own.jobs}
        holds = [end - start for task, _, start, end in runs if task in names and start > now]
        require(holds, f"Nothing ran on site {seed}.")
        hand_over = _usual_hand_over([run for run in runs if run[0] in names])
        found += [
            {
                "site": seed,
                "job": job.name,
                "max_wait": job.max_wait,
                "outlook": expected[job.name]["outlook"],
                "predicted": expected[job.name]["worst_wait"],
                "measured": worst_wait(waits, job.name, now, until),
                "earlier": worst_wait(waits, job.name, 0, now),
                "mean_hold": fmean(holds),
                "longest_hold": max(holds),
                "hand_over": hand_over,
            }
            for job in own.jobs
            if job.name in expected  # a quick run can be over before its next tick
        ]
    return found


def _usual_hand_over(runs):
    """The forecast takes it to be instant, which it is not on a machine that is overloaded."""
    gaps = [
        start - max((end for *_, end in runs if end <= start), default=start)
        for _, since, start, _ in runs
        if since
    ]
    return median(gaps or [0])


def worst_wait(waits, task, after, until):
    """Of the waits that touch this stretch of time, as long as each was by its end."""
    own = ((since, end) for name, since, end in waits if name == task)
    touching = (min(end, until) - since for since, end in own if end > after and since < until)
    return max(touching, default=0)


def add_schedules(jobs):
    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    for job in jobs:
        interval = IntervalSchedule.objects.create(
            every=round(job.every * 1e6), period="microseconds"
        )
        sent_at = timezone.now() - timedelta(seconds=job.every - job.first_in)
        PeriodicTask.objects.create(
            name=job.name, task=job.name, interval=interval, last_run_at=sent_at
        )


def ask(seconds):
    out = io.StringIO()
    call_command("maintenance", "forecast", f"--hours={seconds}s", "--format=json", stdout=out)
    return json.loads(out.getvalue())


def read_history():
    """The runs, and the waits of the calls that still wait or run."""
    from maintenance.models import Call, Run

    present = Call.objects.filter(waiting_since__isnull=False).exclude(stage="dropped")
    rows = present.values_list("task", "waiting_since", "started_at")
    waiting = [(task, since, started_at or time.time()) for task, since, started_at in rows]
    runs = Run.objects.filter(first=True)
    return list(runs.values_list("task", "waiting_since", "started_at", "ended_at")), waiting


def report(figures):
    jobs = figures["jobs"]
    starved = [job["measured"] > job["max_wait"] for job in jobs]

    def row(name, guess):
        errors = [abs(guess(job) - job["measured"]) for job in jobs]
        warned = [guess(job) > job["max_wait"] for job in jobs]
        within = (
            fmean(error <= job[hold] for error, job in zip(errors, jobs, strict=True))
            for hold in ("mean_hold", "longest_hold")
        )
        outcomes = list(zip(warned, starved, strict=True))
        foreseen = f"{outcomes.count((True, True))} of {sum(starved)}"
        false = f"{outcomes.count((True, False))} of {starved.count(False)}"
        return name, *(f"{x:.0%}" for x in within), f"{median(errors):.2f} s", foreseen, false

    headers = ["", "Within a mean hold", "Within the longest", "Median error"]
    rows = [
        row("The forecast", lambda job: job["predicted"]),
        row("Guessing the worst wait so far", lambda job: job["earlier"]),
        row("Guessing no wait", lambda job: 0),
    ]
    unsure = sum(job["outlook"] in ("unsure", "no-history") for job in jobs)
    wait, hold, hand_over = (
        median(column(jobs, x)) for x in ("measured", "mean_hold", "hand_over")
    )
    summary = (
        f"{len(jobs)} jobs on {len(set(column(jobs, 'site')))} sites, with {figures['warm_up']} s "
        f"of history, over {figures['length']} s. Unsure or without history: {unsure}. Medians: a "
        f"job's worst wait {wait:.1f} s, a mean hold {hold:.1f} s, a hand-over {hand_over:.3f} s."
    )
    return f"{summary}\n\n{table([*headers, 'Starvations foreseen', 'False alarms'], rows)}"
