"""The tasks of a chaos run. Only its workers and beat import this module."""

import functools
import logging
import time

from celery import shared_task, signals
from celery.schedules import crontab
from django.dispatch import receiver
from kombu import Producer

from maintenance import Defer, LeasedTask, current_hold, shared
from maintenance.celery.messages import BOUNCE_HEADER
from maintenance.signals import task_deferred
from tests.chaos.workload import ACKS_LATE
from tests.harness.inside import arriving_message, record, wait_for_gate

# Two lines for each message would cost a good part of the run's time.
for chatty in ("celery.app.trace", "celery.worker.strategy"):
    logging.getLogger(chatty).setLevel(logging.WARNING)


@signals.task_prerun.connect
def witness_arrival(task, **_):
    request, message = task.request, arriving_message()
    record(
        "arrived",
        retries=request.retries,
        call_id=message and message.call_id,
        resent=bool(message and (message.delivery.woken_at or message.bounces)),
        redelivered=bool(request.delivery_info.get("redelivered")),
    )


@signals.task_postrun.connect
def witness_departure(state, **_):
    record("left", state=state)


def witness_bounce(producer, *args, publish=Producer.publish, **kwargs):
    published = publish(producer, *args, **kwargs)
    if BOUNCE_HEADER in (kwargs.get("headers") or ()):
        record("bounced")
    return published


Producer.publish = witness_bounce  # A bounce sends no signal.


@receiver(task_deferred)
def witness_deferral(outcome, **_):
    if outcome.deferred_since:
        since, latest = outcome.deferred_since.timestamp(), outcome.deferred_at.timestamp()
        record("deferred", of=outcome.task_name, since=since, latest=latest, count=outcome.count)


def witnessed(*plain, shares=(), **options):
    """Register a guarded task whose body tells the witness when it starts and how it ends."""
    leases = [*plain, *map(shared, shares)]

    def register(function):
        @functools.wraps(function)
        def body(task, tenant=0, other=0, disk=0, seconds=0.02, **kwargs):
            names = {lease.format(tenant=tenant, other=other, disk=disk) for lease in leases}
            try:
                record("start", leases=sorted(names), shared=shares, fence=current_hold().fence)
                time.sleep(seconds)
                function(task, **kwargs)
                record("end", how="returned")
            except BaseException as error:
                record("end", how=type(error).__name__)
                raise

        del body.__wrapped__  # Celery and the lease templates must see the arguments above.
        late = function.__name__ in ACKS_LATE
        return shared_task(
            base=LeasedTask,
            bind=True,
            name=function.__name__,
            lease=list(leases),
            acks_late=late,
            reject_on_worker_lost=late,
            **options,
        )(body)

    return register


def work_through_units(count=10):
    """Takes longer than the time between two ticks, so that a tick makes it step aside."""
    hold = current_hold()
    for unit in range(hold.cursor or 0, count):
        time.sleep(0.05)
        record("unit", number=unit)
        hold.checkpoint(unit + 1)


@witnessed("heavy", max_wait=5)
def backup(task):
    """Sent by beat."""


@witnessed("heavy", "io", max_wait=10)
def reindex(task):
    """Sent by beat."""


@witnessed("tenant-{tenant}")
def refresh(task):
    """Waits behind its tenant's other calls."""


@witnessed("tenant-{tenant}")
def export(task):
    """The same, acknowledged late."""


@witnessed("tenant-{tenant}", "tenant-{other}")
def transfer(task):
    """Would deadlock if its leases were taken one by one."""


@witnessed("io", "tenant-{tenant}", max_wait=20)
def ingest(task):
    """Has a job for each tenant's leases, and they share the slots."""


@witnessed("reports", key="{tenant}")
def summarize(task):
    """Has a job for each tenant by its key, all on one lease."""


@witnessed("io", max_wait=20)
def download(task):
    """Shares a lease of several slots."""


@witnessed(shares=["api"], key="{tenant}")
def fetch(task):
    """Waits for a rate alone, which its tenants share."""


@witnessed("disk-{disk}", shares=["db"], max_wait=20)
def query(task):
    """Runs beside others like it, but never beside a dump."""


@witnessed("db", shares=["api"], max_wait=20)
def dump(task):
    """Needs a rate, and all the shared holders gone."""


@witnessed("night", window=crontab(minute="*/2"), stay_in_window=True)
def nightly(task):
    work_through_units(count=5)


@witnessed()
def ping(task):
    """Only watched, so no fault of the database may hold it back."""


@witnessed("disk-{disk}", "io", max_wait=30)
def archive(task):
    """Now and then revoked."""


@witnessed("heavy", max_wait=20)
def perishable(task):
    """Expires if it has to wait."""


@witnessed("disk-{disk}", max_retries=2)
def flaky(task):
    if task.request.retries < 2:
        raise task.retry(countdown=0)


@witnessed("disk-{disk}", throws=(OSError,))
def broken(task, repaired=False):
    if not repaired:
        raise OSError("disk full")


@witnessed("tenant-{tenant}")
def hesitant(task):
    hold = current_hold()
    if not hold.cursor:
        hold.checkpoint("asked once")
        raise Defer("replica-lag", retry_after=0.2)


@witnessed("heavy", max_wait=20, time_slice=0.1)
def sync(task):
    work_through_units()


@witnessed("heavy", "disk-{disk}", max_wait=20, time_slice=0.1)
def migrate(task):
    work_through_units()


@witnessed("drill")
def drill(task, gate=None):
    if gate:
        wait_for_gate(gate)
