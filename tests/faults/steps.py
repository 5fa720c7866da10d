"""Steps and observations that the fault tests share."""

import time
import uuid
from datetime import datetime
from typing import NamedTuple

POOLS = ["prefork", "threads", "solo", "gevent"]


class Holder(NamedTuple):
    """A run that keeps its lease until the gate named after its id is opened."""

    id: str
    pid: int
    fence: int
    started_at: float


def new_id():
    return str(uuid.uuid4())


def start_holder(site, task="holder", *, lease="heavy", task_id=None, **options):
    call = task_id or new_id()
    site.send(task, [call], {"lease": lease}, task_id=call, **options)
    start = site.wait_for_event("start", id=call)
    return Holder(call, start["pid"], start["fence"], start["at"])


def finish(site, holder):
    site.open_gate(holder.id)
    assert site.result(holder.id) == "done"


def park(site, task="waiter", args=(), kwargs=None, **options):
    call = site.send(task, args, kwargs, **options)
    site.wait_for_event("left", id=call, state="IGNORED")
    return call


def starts(site, call):
    return site.witness.events("start", id=call)


def assert_ran_once(site, call, *, after=None):
    """`after` is a holder that must have ended before the call started."""
    __tracebackhide__ = True
    site.wait_for_state(call, "SUCCESS")
    [start] = starts(site, call)
    if after:
        assert site.witness.events("end", id=after.id)[0]["at"] < start["at"]
        assert after.fence < start["fence"]


def recorded(site, call):
    """What history says of each of the call's runs."""
    return site.call(_read_results, call)


def _read_results(call):
    from maintenance.models import Run

    return list(Run.objects.filter(task_id=call).order_by("fence").values_list("result", flat=True))


def wait_for_record(site, call, *results):
    __tracebackhide__ = True
    site.wait_until(lambda: recorded(site, call) == list(results), f"{call} recorded as {results}")


def check_exit_code(site):
    return site.manage("maintenance", "check", check=False).returncode


def lease_status(site, lease="heavy"):
    return next(row for row in site.status()["leases"] if row["lease"] == lease)


def expiry(site):
    [holder] = lease_status(site)["holders"]
    return timestamp(holder["expires_at"])


def wait_for_renewal(site):
    before = expiry(site)
    site.wait_until(lambda: expiry(site) > before, "a renewal")


def timestamp(iso):
    return datetime.fromisoformat(iso).timestamp()


def let_pass(seconds):
    """For when the passing of time is what is being tested. It never waits for an event."""
    time.sleep(seconds)


def assert_lease_outlasts(site, seconds, task="holder"):
    """A run keeps its lease for this long against a waiter, which then gets it."""
    holder = start_holder(site, task)
    waiter = park(site)
    let_pass(seconds)
    finish(site, holder)

    assert_ran_once(site, waiter, after=holder)
    assert recorded(site, holder.id) == ["succeeded"]
    assert site.streaks() == {}
