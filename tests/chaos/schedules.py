"""Edits to beat's tables, made inside the site while its ticks wait and run."""

import json
from contextlib import suppress
from random import Random

from django.core.exceptions import ValidationError
from django.db import IntegrityError, connections


def edit(seed):
    """Make every kind of edit once. Each schedule is on again afterwards."""
    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    random = Random(seed)
    connections.close_all()  # A fault may have dropped them.

    def change(row, **fields):
        for name, value in fields.items():
            setattr(row, name, value)
        row.save()

    def rename_and_retime(row):
        every = row.interval.every + random.choice([-1000, 1000])
        interval = IntervalSchedule.objects.create(every=every, period=row.interval.period)
        change(row, name=f"{row.task} {random.getrandbits(32)}", interval=interval)

    def give_other_arguments(row):
        change(row, kwargs=json.dumps({**json.loads(row.kwargs), "other": random.getrandbits(32)}))

    def switch_off_and_on(row):
        change(row, enabled=False)
        change(row, enabled=True)

    def deploy(_):
        rows = list(PeriodicTask.objects.filter(interval__isnull=False))
        for row in rows:
            row.delete()
        for row in rows:
            # Beat saves whole rows, and so may have put this one back already.
            with suppress(ValidationError, IntegrityError):
                row.save()

    for action in random.sample(
        [rename_and_retime, give_other_arguments, switch_off_and_on, deploy], 4
    ):
        action(random.choice(list(PeriodicTask.objects.filter(interval__isnull=False))))


def enable_all():
    """Beat may have saved a row as it was while switched off."""
    from django_celery_beat.models import PeriodicTask

    connections.close_all()
    for row in PeriodicTask.objects.filter(enabled=False):
        row.enabled = True
        row.save()
