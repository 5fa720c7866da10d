"""Only the database's clock counts, in whatever zone it is."""

import os
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.faults.servers import PostgreSQL
from tests.faults.steps import (
    assert_ran_once,
    expiry,
    finish,
    let_pass,
    park,
    recorded,
    start_holder,
    starts,
    timestamp,
    wait_for_renewal,
)

pytestmark = pytest.mark.servers("redis-server", "cc")

TTL = 2


@pytest.fixture(scope="module")
def shifted_by():
    """Gives the environment of a process whose wall clock is so many seconds ahead."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # The server may run as another user.
        library, source = f"{directory}/clock.so", Path(__file__).with_name("shifted_clock.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        yield lambda seconds: {"LD_PRELOAD": library, "CLOCK_SHIFT": str(round(seconds))}


@pytest.fixture(scope="module")
def azores():
    with PostgreSQL(timezone="Atlantic/Azores") as server:
        yield server


@pytest.mark.parametrize("skew", [600, -600], ids=["holder ahead", "holder behind"])
def test_worker_clocks_ten_minutes_off_either_way(make_site, shifted_by, skew):
    site = make_site(ttl=TTL)
    site.worker(queues=["other"], concurrency=1, env=shifted_by(-skew), wait=False)
    doomed = site.worker(concurrency=1, env=shifted_by(skew))
    began = time.time()
    holder, waiter = start_holder(site), park(site, queue=site.queue("other"))
    assert began - 1 < holder.started_at - skew < time.time() + 1
    assert began < timestamp(site.task_status("waiter")["deferred_since"]) < time.time()

    let_pass(2 * TTL)
    assert not starts(site, waiter)
    assert site.task_status("holder")["state"] == "running"
    doomed.kill()

    assert_ran_once(site, waiter)


@pytest.mark.parametrize("use_tz", [True, False], ids=["USE_TZ", "no USE_TZ"])
def test_clocks_go_back_during_a_hold_on_a_server_that_is_not_in_utc(
    azores, make_site, shifted_by, use_tz
):
    # 03:00 becomes 02:00 in Berlin, the site's zone, and 01:00 becomes 00:00 in the server's.
    change = datetime(2030, 10, 27, 1, tzinfo=UTC).timestamp()

    def restart_at(moment):
        azores.crash()
        azores.env = os.environ | shifted_by(moment - time.time())
        azores.start()

    def now():
        return timestamp(site.status()["now"])

    settings = {"USE_TZ": use_tz, "TIME_ZONE": "Europe/Berlin"}
    site = make_site(ttl=90, settings=settings, database_url=azores.url)
    site.worker()
    restart_at(change - 60)
    holder, waiter = start_holder(site), park(site)
    since = site.task_status("waiter")["deferred_since"]
    assert change - 61 < timestamp(since) < change

    restart_at(change - 1)
    site.wait_until(lambda: now() > change, "the change")
    wait_for_renewal(site)
    second = park(site)

    status = site.task_status("waiter")
    assert (status["state"], status["deferred_since"]) == ("waiting", since)
    assert change < timestamp(status["deferred_at"]) < now()
    assert change < expiry(site) <= now() + 90
    assert site.task_status("holder")["state"] == "running"
    finish(site, holder)
    for call in (waiter, second):
        assert_ran_once(site, call, after=holder)
    assert recorded(site, holder.id) == ["succeeded"]
