"""A night job, on a database clock that the test can move."""

import time
from dataclasses import replace

from celery import shared_task
from celery.schedules import crontab

from maintenance import LeasedTask, current_hold
from maintenance.store.dialects import DIALECTS
from tests.harness.inside import gate_is_open, record

for vendor, dialect in DIALECTS.items():
    clock = f"({dialect.clock} + (SELECT MAX(seconds) FROM clock_offset))"
    DIALECTS[vendor] = replace(dialect, clock=clock)

NIGHT = crontab(hour="22-23,0-4")


@shared_task(base=LeasedTask, name="reindex", window=NIGHT, stay_in_window=True, lease_ttl=10**6)
def reindex():
    hold = current_hold()
    unit = hold.cursor or 0
    while not gate_is_open("indexed"):
        record("unit", number=unit)
        time.sleep(0.05)
        unit += 1
        hold.checkpoint(unit)
    return unit
