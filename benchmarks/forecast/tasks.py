import random
import time
from math import ceil

from django.conf import settings

from benchmarks import guards
from benchmarks.forecast.plans import CHECKPOINT_SECONDS, JITTER, plan
from maintenance import current_hold, shared


def define(job):
    choose = random.Random(job.name)

    def seconds():
        return job.seconds * choose.uniform(1 - JITTER, 1 + JITTER)

    def in_one_go():
        time.sleep(seconds())

    def in_steps():
        hold = current_hold()
        steps_left = hold.cursor or ceil(seconds() / CHECKPOINT_SECONDS)
        time.sleep(CHECKPOINT_SECONDS)
        for left in range(steps_left - 1, 0, -1):
            hold.checkpoint(left)
            time.sleep(CHECKPOINT_SECONDS)

    leases = [shared(name) if job.shared else name for name in job.leases]
    body = in_steps if job.time_slice else in_one_go
    guards.lease(job.name, body, leases, max_wait=job.max_wait, time_slice=job.time_slice or 0)


for seed in settings.SEEDS:
    for job in plan(seed).jobs:
        define(job)
