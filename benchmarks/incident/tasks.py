import functools
import random
import time

from celery import signals
from django.conf import settings

from benchmarks.incident import scenario
from tests.harness.inside import gate_is_open, record

contender = settings.CONTENDER


@signals.task_prerun.connect
def _slot_taken(**_):
    record("slot-taken")


@signals.task_postrun.connect
def _slot_freed(**_):
    record("slot-freed")


def _work(seconds):
    # Once the replay is over, runs take no time: whatever is left shows itself at once.
    if not gate_is_open(scenario.OVER):
        time.sleep(seconds)


def _probe():
    record("ready")


def _backup():
    _work(scenario.BACKUP_SECONDS)


def _long_job():
    _work(random.randint(*scenario.LONG_JOB_UNITS) * scenario.UNIT_SECONDS)


def _long_job_with_checkpoints():
    from maintenance import current_hold

    hold = current_hold()
    left = hold.cursor or random.randint(*scenario.LONG_JOB_UNITS)
    while left and not gate_is_open(scenario.OVER):
        _work(scenario.UNIT_SECONDS)
        if left := left - 1:
            hold.checkpoint(left)


def _witnessed(name, job):
    @functools.wraps(job)
    def body():
        record("start", task=name)
        finished = False
        try:
            job()
            finished = True
        finally:
            record("end", task=name, finished=finished)

    return body


for name in scenario.PERIODS:
    sliced = "time_slice" in contender.options.get(name, {})
    job = _backup if name == "backup" else _long_job_with_checkpoints if sliced else _long_job
    contender.task(name, _witnessed(name, job), scenario.LOCK)

contender.task("probe", _probe, "probe")
