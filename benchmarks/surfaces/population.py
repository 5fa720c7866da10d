"""The tasks, schedules, waiters and operators' actions of a site that has been busy for a week."""

import json
import time
from datetime import timedelta

from django.utils import timezone

from benchmarks import by_hand
from benchmarks.seeding import SHARED_LEASE, analyze, seed_history

_WAITING_PER_TASK = 10
_PARK_BATCH = 100
JOBS_PER_TASK = 20


def task_names(count):
    """Return the tasks that share one lease, a tenth of them, and the others."""
    names = [f"task-{number:04}" for number in range(count)]
    sharing = max(count // 10, 3)
    return names[:sharing], names[sharing:]


def populate(site, tasks, runs):
    sharing, others = task_names(tasks)
    seed_history(site, runs, sharing, others)
    site.call(register_tasks)
    site.call(add_schedules, sharing + others)
    site.call(add_jobs, sharing + others)
    site.call(add_actions, sharing, runs // 1000)
    site.call(by_hand.take, SHARED_LEASE)
    waiting = sharing * _WAITING_PER_TASK
    for start in range(0, len(waiting), _PARK_BATCH):
        site.call(by_hand.park, waiting[start : start + _PARK_BATCH])
    site.call(analyze)


def register_tasks():
    from maintenance.celery.discovery import guarded_tasks
    from maintenance.celery.guard import guard_of
    from maintenance.models import Task
    from maintenance.store import registry

    registry.register(guard_of(task).spec for task in guarded_tasks().values())
    Task.objects.update(first_seen_at=time.time() - 7 * 86400, last_success_at=time.time())


def add_schedules(tasks):
    """Half are intervals, and half crontabs with a minute of their own."""
    from django_celery_beat.models import CrontabSchedule, IntervalSchedule, PeriodicTask

    from maintenance.models import ScheduleState

    hourly = IntervalSchedule.objects.create(every=1, period=IntervalSchedule.HOURS)

    def timing(number):
        if number % 2:
            return {"interval": hourly}
        hour, minute = divmod(number, 60)
        return {"crontab": CrontabSchedule.objects.create(hour=hour % 24, minute=minute)}

    sent_at = timezone.now() - timedelta(minutes=1)
    PeriodicTask.objects.bulk_create(
        PeriodicTask(name=task, task=task, last_run_at=sent_at, **timing(number))
        for number, task in enumerate(tasks)
    )
    ScheduleState.objects.bulk_create(
        ScheduleState(name=task, task=task, arrived_at=sent_at.timestamp()) for task in tasks
    )


def add_jobs(tasks):
    """Each task's schedule is sent for many tenants, and one job in ten is failing."""
    from maintenance.models import JobState
    from maintenance.rules import jobs

    def state(task, tenant):
        job = jobs.scheduled(task, "", {"tenant": f"tenant-{tenant}"}, task)
        failure = {"failed_at": now - 60, "failure": "ValueError"} if tenant % 10 == 0 else {}
        known = {"task": task, "lease_set": json.dumps([task]), "succeeded_at": now - 3600}
        return JobState(**job._asdict(), **known, **failure, seen_at=now - 60)

    now = time.time()
    states = (state(task, tenant) for task in tasks for tenant in range(JOBS_PER_TASK))
    JobState.objects.bulk_create(states, batch_size=1000)


def add_actions(tasks, count):
    from maintenance.models import Action

    Action.objects.bulk_create(
        Action(
            done_at=time.time() - number * 500,
            verb="pause",
            scope="task",
            name=tasks[number % len(tasks)],
            detail="for 5 min",
            actor="operator",
            reason="deploy",
        )
        for number in range(count)
    )
