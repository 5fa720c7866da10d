"""What operators see of shared holds, rates, and runs that leave at the end of their window."""

import json
import re
from contextlib import ExitStack
from datetime import datetime

import pytest
from celery.schedules import crontab
from django.contrib import admin
from django.urls import path

from maintenance import Defer, Deferred, current_hold, shared
from maintenance.alerts import review
from maintenance.metrics import MetricsView
from maintenance.models import Run
from maintenance.status.current import read_status
from maintenance.status.report import compile_report
from maintenance.testing import busy
from tests.contract.test_pauses_and_windows import move_to

from .admin_pages import open_form, rows, run, url, words
from .command_tools import maintenance
from .test_metrics import scrape
from .watched import SECRET, now

urlpatterns = [path("admin/", admin.site.urls), path("token", MetricsView.as_view(token=SECRET))]
pytestmark = pytest.mark.urls(__name__)

DB, API = shared("db"), shared("api")
CROWD = 60


def lease_json(name):
    leases = json.loads(maintenance("status", "--format", "json").out)["leases"]
    return next(lease for lease in leases if lease["lease"] == name)


def lines(*command):
    return [" ".join(line.split()) for line in maintenance(*command).out.splitlines()]


@pytest.fixture
def crowd(stage, settings):
    """Many shared holders of a lease with two slots, and a plain call that they starve."""
    settings.MAINTENANCE = {"SLOTS": {"db": 2}}
    with ExitStack() as holds:
        for _ in range(CROWD):
            holds.enter_context(busy(DB, by="reader"))
        stage.call(stage.task("dump", lease="db", max_wait=60))
        stage.pass_time(100)
        yield


def test_the_commands_count_a_crowd_of_shared_holders(crowd):
    table = [line for line in lines("status") if line.startswith("db ")]
    assert len(table) == 4
    assert table[0].startswith("db held 0/2, 60 shared reader ")
    assert "+57 more" in table[3]

    why = lines("why", "dump")
    assert sum(line.startswith("`db` is held shared by reader") for line in why) == 3
    assert "And 57 more shared holds of `db`." in why
    assert why[-1].startswith("Next: look at the shared holder")
    assert "end that hold by force" in why[-1]
    assert len(lines("why", "reader")) < 10

    lease = lease_json("db")
    assert (lease["shared_holders"], len(lease["holders"]), lease["slots"]) == (CROWD, CROWD, 2)
    assert all(holder["shared"] for holder in lease["holders"])
    assert [(w["reason"], "shared" in w) for w in lease["waiters"]] == [("lease-held", False)]

    assert lines("release", "db")[-1].startswith("... and 10 more holds")
    assert "And 40 more shared holds of `db`." in lines("pause", "--lease", "db", "--for", "1h")


def test_the_pages_gauges_and_alerts_count_them_too(crowd, admin_client, caplog):
    (row,) = rows(admin_client.get(url("lease_changelist")))
    assert "held 0 of 2 slots, 60 shared holders" in row
    page = admin_client.get(url("lease_detail", name="db"))
    assert len(rows(page, "holds")) == 22
    assert "(shared)" in rows(page, "holds")[0]
    assert "And 38 newer holds." in words(page)
    assert "And 50 newer holds." in words(admin_client.get(url("task_detail", name="reader")))

    gauges = scrape(admin_client)
    assert [gauges[f"lease_{name}", "db"] for name in ("slots", "holders", "shared_holders")] == [
        2,
        0,
        CROWD,
    ]
    review.review()
    assert "And 57 more shared holds of `db`." in caplog.text


def test_a_shared_waiter_is_sent_to_the_plain_holder_of_a_lease_with_free_slots(stage, settings):
    settings.MAINTENANCE = {"SLOTS": {"db": 3}}
    stage.start(stage.task("dump", lease="db"))
    stage.call(
        stage.task("reader", lambda tenant: None, lease=shared("{tenant}"), max_wait=1), "db"
    )
    stage.pass_time(10)
    assert lines("why", "reader")[-1].startswith("Next: look at the holder")
    assert lease_json("db")["waiters"][0]["shared"] is True


def test_fellow_shared_holders_are_not_blamed(stage):
    stage.start(stage.task("fellow", lease=DB))
    blocker = stage.start(stage.task("sync", lease="heavy"))
    stage.call(stage.task("export", lease=[DB, "heavy"], max_wait=1))
    stage.pass_time(10)
    assert f"release --fence {blocker.hold.fence} heavy`" in lines("why", "export")[-1]


def test_a_live_shared_holder_is_blamed_and_an_expired_one_is_listed_first(stage, admin_client):
    stage.start(stage.task("dead", lease=DB, lease_ttl=1000)).die()
    alive = stage.start(stage.task("alive", lease=DB))
    stage.start(stage.task("also dead", lease=DB, lease_ttl=1000)).die()
    stage.call(stage.task("dump", lease="db", max_wait=1))
    stage.pass_time(1001)
    assert f"id {alive.result.id}." in lines("why", "dump")[-1]
    (row,) = rows(admin_client.get(url("lease_changelist")))
    assert row.index("also dead") < row.index("alive")


def test_a_task_s_page_marks_the_leases_that_it_shares(stage, admin_client):
    stage.call(stage.task("export", lease=[API, DB, "heavy"]))
    page, leases = (
        admin_client.get(url("task_detail", name="export")),
        "api (shared), db (shared), heavy",
    )
    assert f"Leases {leases} " in words(page)
    assert leases in rows(page, "runs")[0]


def test_the_stalled_one_of_a_job_s_shared_runs_is_named(stage):
    reader = stage.task("reader", lease=DB, stall_after=100)
    moving, stuck = stage.start(reader), stage.start(reader)
    stage.pass_time(200)
    moving.hold.checkpoint()
    assert f"id {stuck.result.id}." in lines("why", "reader")[-1]


def test_a_forced_release_ends_the_shared_hold_shown_and_no_other(stage, admin_client):
    holders = [stage.start(stage.task(f"reader{number}", lease=DB)) for number in range(5)]
    result = stage.call(stage.task("dump", lease="db"))
    for number, held in enumerate(holders[:4]):
        address = url("lease_release", name="db", fence=held.hold.fence)
        assert f"still waits for {4 - number} other shared" in words(admin_client.get(address))
        assert f"Released hold {held.hold.fence} " in words(open_form(admin_client, address)())
        assert [holder["task"] for holder in lease_json("db")["holders"]] == [
            f"reader{later}" for later in range(number + 1, 5)
        ]
        assert stage.messages() == []
    assert maintenance("release", "db", "--fence", str(holders[0].hold.fence)).code == 1
    assert maintenance("release", "db", "--fence", str(holders[4].hold.fence)).code == 0
    stage.work()
    assert (result.state, Run.objects.filter(result="lost").count()) == ("SUCCESS", 5)


def test_overlapping_shared_holds_count_once_in_the_time_a_lease_was_used(
    stage, settings, admin_client
):
    settings.MAINTENANCE = {"SLOTS": {"db": 2}}
    reader = stage.task("reader", lease=DB)
    stage.call(stage.task("other"))
    stage.pass_time(2 * 3600)
    start = now() + 360 - 3600
    spans = [(-900, 360), (0, 180), (100, 720), (100, 720), (200, 300), (1080, 1440), (1100, 1200)]
    Run.objects.bulk_create(
        [
            *(run("reader", start + a, start + b, lease="db", shared=True) for a, b in spans),
            run("dump", start + 1800, start + 2520, lease="db"),
        ]
    )
    for _ in range(3):
        stage.start(reader)
    stage.pass_time(360)
    # Shared for 720 + 360 + 360 s of the hour, and one of two slots for 720 s.
    report = compile_report(read_status(), start, start + 3600)
    (row,) = (row for row in report.leases if row.lease == "db")
    assert (row.holds, row.utilisation) == (11, pytest.approx(0.5, abs=0.02))
    page = words(admin_client.get(url("lease_detail", name="db", period="hour")))
    assert int(re.search(r"(\d+)% of the time", page)[1]) == pytest.approx(50, abs=2)


@pytest.fixture
def throttled(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api": "2/15m", "host-*": "1/h", "idle": 20}}
    fetch = stage.task("fetch", lease=[API, "heavy"], max_wait=60, rate_limit="9/s")
    for _ in range(5):
        stage.call(fetch)
    stage.pass_time(245)


def test_the_commands_show_a_rate_and_who_waits_for_it(throttled):
    status = lines("status")
    assert any(
        line.startswith("api 2 of 2 per 15 min in 10 min") and line.endswith(" fetch")
        for line in status
    )
    assert "idle 0 of 20 per second now -" in status

    why = " ".join(lines("why", "fetch"))
    assert "It waits for the rate of `api`, for at least 10 min" in why
    assert "RATES allows `api` 2 starts per 15 min, with 2 used." in why
    assert why.endswith("Next: send fewer calls on `api`, or raise its rate in RATES and deploy.")
    assert "rate_limit" not in why
    assert "waits for the rate of `api`, for at least 10 min" in lines("parked", "fetch")[1]

    lease = lease_json("api")
    (waiter,), until = lease["waiters"], lease["rate"].pop("used_up_until")
    assert (lease["state"], lease_json("heavy")["state"]) == ("throttled", "free")
    assert lease["rate"] == {"starts": 2, "seconds": 900, "used": 2}
    assert (waiter["reason"], waiter["rate_of"]) == ("rate-limited", "api")
    assert waiter["not_before"] == until
    assert 500 < datetime.fromisoformat(until).timestamp() - now() <= 660


def test_the_pages_gauges_and_alerts_show_it_too(throttled, admin_client, caplog):
    assert "api throttled 2 of 2 per 15 min, next in 10 min" in words(
        admin_client.get(url("lease_changelist"))
    )
    page = admin_client.get(url("lease_detail", name="api"))
    assert "Starts used 2 of 2 per 15 min Next start allowed in 10 min" in words(page)
    for shown in (page, admin_client.get(url("task_detail", name="fetch"))):
        assert "by the rate of api ; earliest start in 10 min" in rows(shown, "queue")[0]
    parked = rows(admin_client.get(url("task_parked", name="fetch")), "parked")
    assert "waits for the rate of api" in parked[0]

    gauges = scrape(admin_client)
    names = ("starts", "period_seconds", "used_starts")
    assert [gauges[f"lease_rate_{name}", "api"] for name in names] == [2, 900, 2]
    assert 500 < gauges["lease_rate_wait_seconds", "api"] <= 660
    review.review()
    assert "waits for the rate of `api`" in caplog.text


def test_leases_under_a_pattern_have_pages_but_no_labels(throttled, stage, admin_client):
    crawl = stage.task("crawl", lambda host: None, lease=shared("host-{host}"))
    for host in "aabbc":
        stage.call(crawl, host)
    gauges = scrape(admin_client)
    assert not [key for key in gauges if key[0].startswith("lease") and "host-" in key[1]]
    assert gauges["lease_rate_wait_seconds", "(other)"] > 3000
    assert "1 of 1 per hour" in words(admin_client.get(url("lease_detail", name="host-c")))


def test_a_rate_that_nobody_sweeps_is_not_blamed(throttled, stage):
    stage.pass_time(900, sweep=False)
    assert lines("why", "fetch")[-1].startswith("Next: start a worker, or run")


def test_another_tenant_s_rate_is_not_blamed(stage, settings):
    def crawl(host):
        if host == "b":
            raise Defer("robots.txt", retry_after=3600)

    settings.MAINTENANCE = {"RATES": {"host-a": "1/h"}}
    task = stage.task("crawl", crawl, lease=[DB, "host-{host}"], key="{host}")
    for host in "aab":
        stage.call(task, host)
    why = maintenance("why", "crawl", "--job", "b").out
    assert ("It deferred itself" in why, "host-a" in why) == (True, False)


def test_celery_s_rate_limit_is_told_from_a_rate(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api": "100/h"}}
    with busy("api"):
        stage.call(stage.task("fetch", lease=API, rate_limit="1/h", max_wait=1))
    stage.pass_time(20)
    why = " ".join(lines("why", "fetch"))
    assert "Its wake awaits the task's rate_limit" in why
    assert "waits for the rate of" not in why
    assert "Next: start a worker on its queue" in why


def test_a_direct_call_that_a_rate_refused_is_not_put_down_to_celery(stage, settings):
    settings.MAINTENANCE = {"RATES": {"host-*": "1/h"}}
    crawl = stage.task("crawl", lambda host: None, lease="host-{host}")
    crawl("a")
    with pytest.raises(Deferred):
        crawl("a")
    why = maintenance("why", "crawl").out
    assert ("RATES allows `host-a` 1 start per hour" in why, "rate_limit" in why) == (True, False)


def test_a_run_that_leaves_at_the_end_of_its_window(stage, admin_client):
    seen = []

    def reindex():
        move_to(stage, "2031-01-10T05:30Z")
        seen.append(maintenance("why", "reindex").out)
        current_hold().checkpoint(1)

    move_to(stage, "2031-01-10T04:50Z")
    night = crontab(hour="22-23,0-4")
    stage.call(stage.task("reindex", reindex, window=night, stay_in_window=True, max_hold=10**5))
    assert "is running: its window has closed, so it is due to stop." in seen[0]

    resumes = "it resumes from its checkpoint in the next window, in 16 h"
    for command in (["status"], ["why", "reindex"], ["parked", "reindex"]):
        assert resumes in maintenance(*command).out
    page = admin_client.get(url("task_detail", name="reindex"))
    assert resumes in rows(page, "queue")[0]
    assert "yielded window closed" in rows(page, "runs")[0]
    (waiter,) = lease_json("heavy")["waiters"]
    assert (waiter["yielded"], waiter["reason"]) == (True, "outside-window")
    assert waiter["not_before"] == "2031-01-10T22:00:00+00:00"
