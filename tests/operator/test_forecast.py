"""`maintenance forecast` and expected starts, on real history, queues and schedules."""

import json
import re

import pytest
from celery import Task
from celery.schedules import crontab

from maintenance import Defer, current_hold, shared
from maintenance.beat import tracking
from maintenance.commands import forecast as command
from maintenance.forecast import ahead
from maintenance.models import Run
from maintenance.rules.jobs import keyed
from maintenance.store import database, recent_runs, write_access
from maintenance.values import utc
from tests.contract.stage import table_away

from .admin_pages import rows, url, words
from .command_tools import maintenance
from .watched import go_to, moment, now

pytest.importorskip("django_celery_beat")

from .schedule_tools import DAY, HOUR, add, cron, disable, every

pytestmark = pytest.mark.usefixtures("django_on_stage_time")


@pytest.fixture(autouse=True)
def _at_noon(stage):
    go_to(stage, "2031-03-04T12:00Z")


def taking(stage, name, seconds, **options):
    def body(*args, **kwargs):
        stage.pass_time(seconds, sweep=False)

    return stage.task(name, body, **options)


def scheduled(stage, task, timing, *args, name=None, **fields):
    """Give the task a schedule, one tick of which has run."""
    name = name or f"{task.name} schedule"
    row = add(name, task=task.name, args=json.dumps(args), **timing, **fields)
    tracking.reconcile()
    stage.tick(task, *args, headers={"periodic_task_name": name})
    return row


def forecast(*arguments):
    done = maintenance("forecast", "--format", "json", *arguments)
    assert done.error == ""
    data = json.loads(done.out)
    data["jobs"] = {job.get("job", job["task"]): job for job in data["jobs"]}
    return data


def outlooks(*arguments):
    return {name: job["outlook"] for name, job in forecast(*arguments)["jobs"].items()}


def near(seconds):
    return pytest.approx(seconds, abs=30)


def test_it_tells_today_that_tonights_backup_will_starve(stage):
    sync = scheduled(stage, taking(stage, "sync", 2 * HOUR), cron(0, 1), "s3cret")
    scheduled(stage, taking(stage, "backup", 600, max_wait=900), cron(0, 2))

    data = forecast()
    backup = data["jobs"]["backup schedule"]
    assert (backup["outlook"], backup["worst_wait"]) == ("starves", near(HOUR))
    assert moment(backup["waits_from"]) == moment("2031-03-05T02:00Z")
    assert backup["blame"] == {"sync [sync schedule]": near(HOUR)}
    assert data["leases"][0]["load"] == pytest.approx(7800 / DAY, abs=0.001)
    assert data["complete"]

    done = maintenance("forecast", "--check")
    assert done.code == 2
    assert done.out.endswith("Expected to starve: backup [backup schedule].\n")
    assert "s3cret" not in done.out + json.dumps(data)
    assert maintenance("forecast").code == 0
    assert maintenance("forecast", "--check", "--hours", "6").code == 0

    disable(sync)
    done = maintenance("forecast", "--check")
    assert (done.code, "No job is expected to starve" in done.out) == (0, True)


def test_an_overloaded_lease_fails_the_check_though_nobody_starves(stage, settings):
    for name in "ab":
        scheduled(stage, taking(stage, name, 2400, max_wait=DAY), every(1))
    done = maintenance("forecast", "--check")
    assert (done.code, done.out.splitlines()[-1]) == (2, "Overloaded: heavy.")
    settings.MAINTENANCE = {"SLOTS": {"heavy": 2}}
    assert maintenance("forecast", "--check").code == 0


def test_a_job_with_no_history_is_named(stage):
    task = taking(stage, "sync", 60)
    scheduled(stage, task, every(1), 1, name="old")
    add("new", task="sync", args="[2]", **every(1))
    assert outlooks() == {"new": "no-history", "old": "unsure"}
    done = maintenance("forecast", "--check")
    assert "No history, so their holds are left out: sync [new]." in done.out
    assert (done.code, done.out.endswith("the forecast is incomplete.\n")) == (0, True)


def test_each_job_has_its_own_history_however_rarely_it_runs(stage):
    task = stage.task("job", lambda seconds: stage.pass_time(seconds, sweep=False))
    scheduled(stage, task, cron(0, 2), 3000, name="rare")
    scheduled(stage, task, every(1), 100, name="frequent")
    last = Run.objects.latest("ended_at")
    fields = {k: v for k, v in vars(last).items() if k not in ("id", "_state")}
    Run.objects.bulk_create(Run(**fields | {"call_id": f"{n}:0"}) for n in range(200))
    holds = {name: job["usual_hold"] for name, job in forecast()["jobs"].items()}
    assert holds == {"rare": near(3000), "frequent": near(100)}


def test_a_scheduler_that_sends_a_tick_for_each_tenant(stage):
    task = taking(stage, "sync", 600)
    add("sync schedule", task="sync", **cron(0, 2))
    for tenant in "abc":
        stage.tick(task, headers={"_schema_name": tenant})
    jobs = forecast()["jobs"]
    assert sorted(jobs) == [f"sync schedule, _schema_name={tenant}" for tenant in "abc"]
    assert [job["worst_wait"] for job in jobs.values()] == [near(1200), near(600), 0]


def test_a_job_that_has_yielded_is_expected_to_yield_again(stage, monkeypatch):
    backup = taking(stage, "backup", 60, max_wait=900)

    def sync():
        hold = current_hold()
        for step in range(hold.cursor or 0, 12):
            if step == 5:
                stage.tick(backup)
            stage.pass_time(600, sweep=False)
            hold.checkpoint(step + 1)

    add("backup schedule", task="backup", **cron(0, 2))
    scheduled(stage, stage.task("sync", sync, time_slice=0), cron(0, 1))
    stage.work()
    assert stage.runs == ["sync", "backup", "sync"]
    jobs = forecast()["jobs"]
    assert jobs["sync schedule"]["usual_hold"] == near(2 * HOUR)
    assert jobs["backup schedule"]["worst_wait"] == near(600)

    monkeypatch.setattr(command, "COMMAND", command.COMMAND._replace(runs=4))
    assert "stepped aside too often to read" in forecast()["caveats"][0]


def test_a_night_job_is_expected_to_stop_as_promptly_as_it_did(stage):
    def reindex():
        hold = current_hold()
        for step in range(hold.cursor or 0, 6):
            stage.pass_time(1500, sweep=False)
            hold.checkpoint(step + 1)

    scheduled(stage, taking(stage, "backup", 60), cron(0, 3))
    go_to(stage, "2031-03-05T01:00Z")
    options = {"window": crontab(hour="1-2"), "stay_in_window": True}
    scheduled(stage, stage.task("reindex", reindex, **options), cron(0, 1))
    go_to(stage, "2031-03-06T01:00Z")
    stage.work()
    assert stage.runs.count("reindex") == 2
    go_to(stage, "2031-03-07T00:00Z")
    assert forecast()["jobs"]["backup schedule"]["worst_wait"] == near(300)


def test_the_starts_that_a_rate_has_already_allowed_count(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api": "2/h"}}
    fetch = taking(stage, "fetch", 1, lease=shared("api"), max_wait=DAY)
    for _ in range(5):
        stage.call(fetch)
    data = forecast()
    job, (lease,) = data["jobs"]["fetch"], data["leases"]
    assert (job["worst_wait"], job["blame"]) == (near(2 * HOUR), {"rate-limited": near(2 * HOUR)})
    assert (lease["load"], lease["of_rate"]) == (3 / 48, True)


def test_a_schedules_shared_lease_is_played_as_shared(stage):
    for name in "ab":
        scheduled(
            stage,
            stage.task(name, lambda n: stage.pass_time(600), lease=shared("db-{n}")),
            cron(0, 2),
            1,
        )
    assert [job["worst_wait"] for job in forecast()["jobs"].values()] == [0, 0]


def test_a_waiting_tick_is_replaced_by_the_next_and_keeps_its_wait(stage):
    backup, sync = taking(stage, "backup", 600), stage.task("sync")
    scheduled(stage, backup, every(1))
    held = stage.start(sync)
    stage.pass_time(5 * HOUR)
    held.end()
    stage.start(sync)
    stage.tick(backup)
    stage.pass_time(600)
    backup = forecast()["jobs"]["backup schedule"]
    assert (backup["worst_wait"], backup["blame"]) == (near(5 * HOUR), {"sync": near(17400)})


def test_a_pause_that_has_ended_does_not_count_towards_starvation(stage):
    backup = taking(stage, "backup", 1)
    stage.call(backup)
    maintenance("pause", "--task", "backup", "--for", "5h")
    stage.call(backup)
    stage.pass_time(5 * HOUR + 60, sweep=False)
    job = forecast()["jobs"]["backup"]
    assert (job["outlook"], job["worst_wait"]) == ("ok", near(60))


def test_a_backlog_beyond_the_limit_is_still_seen_to_starve(stage, monkeypatch):
    monkeypatch.setattr(command, "COMMAND", command.COMMAND._replace(parked_calls=3))
    export = taking(stage, "export", 600)
    stage.call(export)
    maintenance("pause", "--task", "export", "--for", "1m")
    for _ in range(12):
        stage.call(export)
    data = forecast()
    job = data["jobs"]["export"]
    assert (job["outlook"], job["at_least"]) == ("starves", True)
    assert job["worst_wait"] == pytest.approx(11 * 600, rel=0.05)
    assert "export has too many parked calls" in data["caveats"][0]


@pytest.mark.parametrize(
    ("limit", "words"), [({"effort": 20}, "only for the first"), ({"schedules": 1}, "1 schedule")]
)
def test_a_bounded_forecast_says_so_and_calls_nothing_healthy(stage, monkeypatch, limit, words):
    monkeypatch.setattr(command, "COMMAND", command.COMMAND._replace(**limit))
    for name in "ab":
        scheduled(stage, taking(stage, name, 60), cron(0, "*"))
    assert (set(outlooks().values()), forecast()["complete"]) == ({"unsure"}, False)
    out = maintenance("forecast").out
    assert (words in out, "No job is expected" in out) == (True, False)


def test_a_month_costs_no_more_than_a_week(stage, monkeypatch):
    monkeypatch.setattr(command, "COMMAND", command.COMMAND._replace(effort=5))
    scheduled(stage, taking(stage, "sync", 60), cron(0, "*"))
    day, week, month = (
        forecast("--hours", length)["leases"][0]["played_until"] for length in ("1d", "7d", "31d")
    )
    assert day < week == month


def test_a_silent_beat_leaves_only_its_own_leases_unsure(stage):
    task = stage.task("sync", lambda tenant: None, lease="{tenant}")
    scheduled(stage, task, every(1), "a", name="silent")
    scheduled(stage, task, every(9), "b", name="not due")
    stage.pass_time(2 * HOUR)
    assert outlooks() == {"silent": "unsure", "not due": "ok"}


def test_watched_tasks_are_left_out(stage, settings):
    settings.MAINTENANCE = {"WATCH": True}
    scheduled(stage, taking(stage, "backup", 60), every(1))
    stage.start(stage.task("watched", lease=[]))
    stage.task("plain", base=Task)
    for name in ("watched", "plain"):
        add(name, task=name, **every(1))
    assert (outlooks(), forecast()["complete"]) == ({"backup schedule": "ok"}, True)


def test_a_schedule_that_it_cannot_see_is_named(stage):
    stage.task("backup")
    stage.app.conf.beat_schedule = {"nightly": {"task": "backup", "schedule": DAY}}
    assert forecast()["caveats"] == ["Left out: a schedule of backup has no PeriodicTask."]


def test_a_lease_that_only_a_worker_can_name_comes_from_history_or_is_missed_aloud(stage):
    context = {"tenant": "a"}
    task = taking(stage, "sync", 2 * HOUR, lease=lambda *args: f"db-{context['tenant']}")
    scheduled(stage, task, cron(0, 1))
    scheduled(stage, taking(stage, "backup", 60, lease="db-a", max_wait=900), cron(0, 2))
    context.clear()
    add("new", task="sync", args="[1]", **cron(0, 1))
    tracking.reconcile()
    assert outlooks()["backup schedule"] == "starves"
    assert forecast()["caveats"] == ["Left out: this process cannot tell which job `new` sends."]


def test_a_lease_none_of_whose_calls_was_read_is_named(stage, monkeypatch):
    def sync(tenant):
        raise Defer("not yet", retry_after=HOUR)

    task = stage.task("sync", sync, lease="{tenant}")
    for tenant in "ab":
        stage.call(task, tenant)
    monkeypatch.setattr(command, "COMMAND", command.COMMAND._replace(parked_calls=1))
    assert "Something may be missing: sync has too many parked calls." in forecast()["caveats"]


@pytest.mark.parametrize("table", ["maintenance_call", "maintenance_run"])
def test_an_unreadable_database_is_not_healthy(stage, table):
    scheduled(stage, taking(stage, "backup", 60), every(1))
    with table_away(table):
        done = maintenance("forecast", "--check")
    assert (done.code, done.out) == (3, "")


def test_nor_is_one_that_refuses_writes(stage, monkeypatch):
    monkeypatch.setattr(write_access, "refusal", lambda session: "the database is read-only")
    assert maintenance("forecast", "--check").code == 3
    assert not forecast()["complete"]


@pytest.mark.parametrize(("text", "seconds"), [("6", 21600), ("0.5", 1800), ("90m", 5400)])
def test_hours(stage, text, seconds):
    data = forecast("--hours", text)
    assert moment(data["until"]) - moment(data["now"]) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "soon", "745"])
def test_wrong_hours(stage, text):
    assert "--hours" in maintenance("forecast", f"--hours={text}").error


def behind_a_sync(stage, *, history=True, **options):
    """A backup waits for a sync that is ten minutes into its usual hour."""
    sync, backup = stage.task("sync", time_slice=DAY), taking(stage, "backup", 1200, max_wait=900)
    stage.call(backup)
    if history:
        held = stage.start(sync)
        stage.pass_time(HOUR + 20)
        held.end()
    held = stage.start(sync)
    stage.pass_time(600)
    stage.call(backup, **options)
    return held, backup


def test_why_and_the_pages_give_each_waiting_call_its_expected_start(stage, admin_client):
    _, backup = behind_a_sync(stage)
    stage.call(backup)
    sentence = "Its next call is expected to start in 50 min, at "
    assert sentence in maintenance("why", "backup").out
    assert "expected" not in maintenance("why", "sync").out

    task_page = admin_client.get(url("task_detail", name="backup"))
    assert sentence in words(task_page.text)
    for page in (task_page, admin_client.get(url("lease_detail", name="heavy"))):
        assert "in 50 min" in str(rows(page, "queue"))
    first, second = rows(admin_client.get(url("task_parked", name="backup")), "parked")
    assert ("in 50 min" in first, "in 70 min" in second) == (True, True)


def test_history_is_read_in_bounded_statements_on_one_connection(stage, monkeypatch):
    behind_a_sync(stage)
    connect, opened = database.connect, []
    monkeypatch.setattr(database, "connect", lambda lasting: opened.append(1) or connect(lasting))
    monkeypatch.setattr(recent_runs, "_RUNS_AT_ONCE", 1)
    assert "expected to start in 50 min" in maintenance("why", "backup").out
    assert len(opened) <= 2  # the other is for the status


def test_many_waiting_tenants_do_not_use_up_the_forecast_of_the_one_asked_about(
    stage, settings, admin_client, monkeypatch
):
    monkeypatch.setattr(ahead, "PAGE", ahead.PAGE._replace(effort=60))
    monkeypatch.setattr(ahead, "_MOST_WAITS", 2)
    settings.MAINTENANCE = {"RATES": {"api-*": "1/h"}}
    fetch = stage.task("fetch", lambda n: None, lease=[shared("db"), "api-{n}"], key="t{n}")
    for tenant in [*range(30)] * 2:
        stage.call(fetch, tenant)
    exact = re.compile(r"Its next call is expected to start in [^,]*, at [^,]*\.\s")
    assert exact.search(maintenance("why", "fetch").out)
    last = keyed("fetch", "t29").id
    assert exact.search(words(admin_client.get(url("task_detail", name="fetch", job=last))))
    (row,) = rows(admin_client.get(url("task_parked", name="fetch", job=last)), "parked")
    assert re.search(r"in \d+ (min|h)( \d+ s)? Drop$", row)


def test_progress_tells_more_than_history(stage):
    held, _ = behind_a_sync(stage)
    held.hold.checkpoint(done=0, total=100)
    stage.pass_time(620)
    held.hold.checkpoint(done=50, total=100)
    assert "expected to start in 10 min" in maintenance("why", "backup").out


def test_no_start_is_made_up(stage, admin_client):
    behind_a_sync(stage, history=False)
    assert "has no expected start: sync has no history." in maintenance("why", "backup").out
    page = admin_client.get(url("lease_detail", name="heavy"))
    assert "unknown sync has no history" in str(rows(page, "queue"))
    assert "Waits may be longer than expected: sync has no history." in page.text


def test_nor_behind_a_run_that_has_far_outlasted_its_history(stage):
    behind_a_sync(stage)
    stage.pass_time(3 * HOUR)
    assert "no expected start: sync has run far longer" in maintenance("why", "backup").out


def test_nor_for_a_call_that_will_have_expired(stage):
    behind_a_sync(stage, expires=utc(now() + 2 * HOUR))
    assert "it is expected to expire first" in maintenance("why", "backup").out


def test_the_timeline_goes_on_past_now(stage, admin_client):
    behind_a_sync(stage)
    page = admin_client.get(url("lease_detail", name="heavy", period="day")).text
    bars = re.findall(r'<rect class="expected[^"]*" x="(.*?)%" width="(.*?)%"', page)
    minutes = sorted((round(float(x) * 21.6 - 1440), round(float(w) * 21.6)) for x, w in bars)
    assert minutes == [(0, 50), (50, 20)]
    assert '<span class="alarm">expected wait 50 min</span>' in page
    assert "Not forecast" not in page


def test_a_page_says_how_far_its_forecast_got(stage, admin_client, monkeypatch):
    monkeypatch.setattr(ahead, "PAGE", ahead.PAGE._replace(effort=1))
    behind_a_sync(stage)
    page = words(admin_client.get(url("lease_detail", name="heavy", period="day")).text)
    assert ("covers only the next 50 min" in page, "Not forecast" in page) == (True, True)
    assert "or later: the forecast goes no further." in maintenance("why", "backup").out
