"""`WATCH` with real workers: whatever becomes of the database, a plain task runs as before."""

import os
import signal
from contextlib import contextmanager

import psycopg
import pytest

from tests.faults.steps import let_pass, recorded, wait_for_record

pytestmark = pytest.mark.servers("redis-server")

TICK = {"periodic_task_name": "nightly"}


@pytest.fixture
def make_site(make_site, proxy):
    def make(ttl=3600, settings=None, **options):
        return make_site(
            ttl=ttl,
            maintenance={"WATCH": True},
            settings={"CELERY_IMPORTS": ["tests.faults.watched_tasks"], **(settings or {})},
            database_options={"PORT": proxy.port},
            **options,
        )

    return make


def state(site, task):
    return (site.task_status(task) or {}).get("state")


def run_ticks(site):
    """More than could end within the test's patience, if each waited for the database."""
    calls = [site.send("report", headers=TICK) for _ in range(100)]
    site.wait_for_event("start", id=calls[-1], timeout=30)
    assert {site.result(call) for call in calls} == {"done"}
    return calls


def count_results():
    from maintenance.models import Run

    return list(Run.objects.values_list("result", flat=True))


@pytest.mark.parametrize(
    ("trouble", "pool"),
    [
        *((trouble, "prefork") for trouble in ("down", "locked", "silent")),
        *(("silent", pool) for pool in ("threads", "gevent")),
    ],
)
def test_tasks_run_through_an_outage_and_are_recorded_after_it(
    make_site, postgresql, proxy, trouble, pool
):
    @contextmanager
    def outage():
        if trouble == "locked":
            url = f"{postgresql.url.rpartition('/')[0]}/{site.database.settings['NAME']}"
            with psycopg.connect(url) as connection:
                connection.execute("LOCK maintenance_call, maintenance_task")
                yield
        else:
            (postgresql.crash if trouble == "down" else proxy.cut_off)()
            yield
            (postgresql.start if trouble == "down" else proxy.reconnect)()

    site = make_site(ttl=1)
    site.worker(pool=pool)
    long_run = site.send("report", ["end"], headers={"periodic_task_name": "long"})
    site.wait_until(lambda: state(site, "report") == "running", "the run to show")

    with outage():
        calls = run_ticks(site)
        let_pass(2)  # twice the TTL, which would cost a guarded run its lease
        site.open_gate("end")
        assert site.result(long_run) == "done"

    site.wait_until(
        lambda: site.call(count_results).count("succeeded") == len(calls) + 1, "every record"
    )
    site.wait_until(lambda: state(site, "report") == "ok", "the task to be ok")


def test_tasks_run_before_the_tables_exist(make_site):
    site = make_site(migrate=False)
    worker = site.worker(concurrency=1)
    run_ticks(site)
    assert worker.log.count("Cannot record watched runs") == 1


def test_a_program_runs_while_the_database_is_silent(make_site, proxy):
    site = make_site()
    proxy.cut_off()
    assert site.manage("maintenance", "run", "--no-lease", "--", "echo", "ran").stdout == "ran\n"


def test_on_sqlite_a_long_write_of_its_own_does_not_make_it_look_lost(make_site):
    site = make_site(ttl=3, database_url="sqlite://")
    site.worker(pool="solo")
    call = site.send("write", ["end"], headers=TICK)
    site.wait_for_event("start", id=call)
    let_pass(5)
    assert state(site, "write") == "running"
    site.open_gate("end")
    wait_for_record(site, call, "succeeded")


def test_killed_processes_time_limits_and_recycled_processes(make_site):
    site = make_site()
    site.worker(concurrency=1, args=["--max-tasks-per-child=2"])
    for _ in range(3):
        wait_for_record(site, site.send("report", headers=TICK), "succeeded")
    soft = site.send("report", ["never"], headers=TICK, soft_time_limit=2)
    assert type(site.result(soft)).__name__ == "SoftTimeLimitExceeded"
    wait_for_record(site, soft, "failed")

    hard = site.send("report", ["never"], headers=TICK, time_limit=2)
    wait_for_record(site, hard, "lost")
    killed = site.send("report", ["never"], headers={"periodic_task_name": "other"})
    pid = site.wait_for_event("start", id=killed)["pid"]
    site.wait_until(lambda: site.call(count_calls), "the run to show")
    os.kill(pid, signal.SIGKILL)
    wait_for_record(site, killed, "lost")
    assert type(site.result(killed)).__name__ == "WorkerLostError"
    assert state(site, "report") == "failing"


def count_calls():
    from maintenance.models import Call

    return Call.objects.count()


@pytest.mark.parametrize("scheduler", ["plain", "database"])
def test_real_beat(make_site, scheduler):
    entries = {"often": {"task": "flaky", "schedule": 1}} if scheduler == "plain" else {}
    site = make_site(settings={"CELERY_BEAT_SCHEDULE": entries})
    site.worker()
    if scheduler == "plain":
        beat = site.beat(scheduler="celery.beat:PersistentScheduler")
    else:
        site.schedule("flaky", 1, name="often")
        beat = site.beat()
    unscheduled = site.send("report")
    site.wait_until(lambda: state(site, "flaky") == "failing", "a failure")
    assert site.task_status("flaky")["job"] == "often"
    beat.kill()

    site.open_gate("mended")
    site.wait_until(
        lambda: site.result(site.send("flaky")) or state(site, "flaky") == "ok", "a call by hand"
    )
    assert (site.result(unscheduled), recorded(site, unscheduled)) == ("done", [])
