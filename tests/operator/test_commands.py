import json
import socket
from argparse import ArgumentTypeError

import pytest

from maintenance import times
from maintenance.celery import discovery
from maintenance.models import Action
from tests.contract.stage import streak
from tests.operator.command_tools import maintenance


@pytest.mark.parametrize("text", ["90m", "1h30m", "1h 30m", "1.5h", "90 minutes", "1:30", "5400"])
def test_durations_as_people_type_them(text):
    assert times.positive_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "soon", "-5m", "0", "nan", "inf", "1..5h", "99999999d"])
def test_wrong_durations(text):
    with pytest.raises(ArgumentTypeError):
        times.positive_duration(text)


def test_a_date_without_a_zone_is_local(settings):
    settings.TIME_ZONE = "Europe/Berlin"
    assert times.date("2030-01-31 18:00") == times.date("2030-01-31T17:00Z")
    assert times.date("2030-01-31") == times.date("2030-01-30 23:00 UTC")


def test_status_why_and_check_agree_on_a_starved_task(stage):
    held = stage.start(stage.task("reindex", max_hold=10**6))
    stage.call(stage.task("backup", max_wait=600))
    assert maintenance("check", "--task", "backup")[:2] == (0, "OK: 1 task (1 waiting)\n")
    stage.pass_time(7800)

    rows = [line.split() for line in maintenance("status").out.splitlines()]
    assert ["backup", "starved"] in [row[:2] for row in rows]
    assert ["heavy", "held", "1/1", "reindex", str(held.hold.fence)] in [row[:5] for row in rows]
    diagnosis = "backup starved for 2 h 10 min (limit 10 min)"
    assert maintenance("check", "--task", "backup")[:2] == (2, f"CRITICAL: {diagnosis}\n")
    why = maintenance("why", "backup").out
    assert why.startswith(diagnosis)
    assert "`heavy` is held by reindex on " in why


@pytest.mark.parametrize("typed", ["Nightly", "shop.nigthly"])
def test_a_mistyped_name_gets_a_suggestion(stage, typed):
    stage.task("shop.nightly")
    assert "Did you mean 'shop.nightly'?" in maintenance("why", typed).error
    assert maintenance("check", "--task", typed).code == 3
    assert "--force" in maintenance("pause", "--task", typed, "--for", "1h").error
    assert not Action.objects.exists()


def test_a_name_cannot_drive_the_terminal(stage):
    stage.task("a\x1b[2J\nb")
    assert "a\\x1b[2J\\nb" in maintenance("status").out


def test_pause_names_the_holder_and_resume_wakes_the_waiter(stage):
    held = stage.start(stage.task("sync"))
    who = ("--actor", "ops", "--reason", "deploy")
    paused = maintenance("pause", "--lease", "heavy", "--for", "2h", "--wait", "0", *who)
    assert paused.code == 75
    assert "held by sync" in paused.out
    held.end()
    stage.call(stage.task("backup"))
    assert streak("backup").reason == "paused"

    assert maintenance("resume", "--lease", "heavy", *who).code == 0
    stage.work()
    assert stage.runs == ["sync", "backup"]
    recorded = Action.objects.order_by("id").values_list("verb", "actor", "reason")
    assert list(recorded) == [("pause", "ops", "deploy"), ("resume", "ops", "deploy")]
    assert "Nothing is paused" in maintenance("resume", "--all").error


def test_pause_waits_until_the_holder_has_ended(stage, monkeypatch):
    held = stage.start(stage.task("sync"))
    clock = type("Clock", (), {"monotonic": lambda: 0, "sleep": lambda _: held.end()})
    monkeypatch.setattr("maintenance.commands.pausing.time", clock)
    done = maintenance("pause", "--all", "--until", "2099-01-01", "--wait")
    assert (done.code, done.out.splitlines()[-1][:7]) == (0, "Drained")


def test_release_ends_only_the_hold_it_names(stage):
    fence = stage.start(stage.task("sync")).hold.fence
    for wrong in ([], ["--fence", fence + 1]):
        refused = maintenance("release", "heavy", *wrong)
        assert (refused.code, refused.out.split(":")[0]) == (1, f"--fence {fence}")
    assert "may still be running" in maintenance("release", "heavy", "--fence", fence).out
    assert "@" in Action.objects.get().actor


def test_forget_drops_waiting_calls(stage):
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    assert "dropped 1 waiting call" in maintenance("forget", "backup").out
    assert streak("backup") is None


def test_forget_clears_one_tenant(stage):
    stage.call(stage.task("sync", lambda tenant: 1 / tenant, lease="tenant-{tenant}"), 0)
    assert maintenance("forget", "sync", "--lease", "tenant-1").code == 1
    assert maintenance("check", "--task", "sync").code == 2
    assert maintenance("forget", "sync", "--lease", "tenant-0").code == 0
    assert maintenance("check", "--task", "sync").code == 0


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_check_is_unknown_when_the_server_is_unreachable(new_site, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "away", "HOST": "127.0.0.1"}
        settings = {"DATABASES": {"default": database | {"PORT": server.getsockname()[1]}}}
        done = new_site(migrate=False).manage(
            "maintenance", "check", settings=settings, check=False
        )
    assert (done.returncode, done.stderr, done.stdout.count("\n")) == (3, "", 1)
    assert done.stdout.startswith("UNKNOWN: ")


def test_sweep_wakes_a_call_whose_pause_has_ended(stage):
    backup = stage.task("backup")
    maintenance("pause", "--all", "--for", "1m")
    stage.call(backup)
    stage.pass_time(61, sweep=False)
    assert not stage.messages()
    assert maintenance("sweep").code == 0
    assert len(stage.messages()) == 1


def test_check_is_unknown_whenever_it_cannot_tell(new_site):
    site = new_site(migrate=False)
    for arguments, settings in (([], {}), (["--nope"], {}), ([], {"MAINTENANCE": {"SLOT": 1}})):
        done = site.manage("maintenance", "check", *arguments, settings=settings, check=False)
        assert (done.returncode, done.stderr) == (3, "")
        assert done.stdout.startswith("UNKNOWN: ")
        assert done.stdout.count("\n") == 1
    done = site.manage("maintenance", "check", "--traceback", check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (3, True)


def test_watch_repeats_until_interrupted(stage, monkeypatch):
    def sleep(seconds):
        sleeps.append(seconds)
        if len(sleeps) == 2:
            raise KeyboardInterrupt

    sleeps = []
    monkeypatch.setattr("maintenance.commands.status.time", type("Clock", (), {"sleep": sleep}))
    done = maintenance("status", "--format", "json", "--watch", "1m")
    assert ["now" in json.loads(line) for line in done.out.splitlines()] == [True, True]
    assert (done.code, sleeps) == (0, [60, 60])


def test_a_short_name_works_where_only_one_task_can_be_meant(stage):
    for name in ("shop.tasks.backup", "shop.tasks.sync", "crm.tasks.sync"):
        stage.task(name)
    assert maintenance("why", "backup").out.startswith("shop.tasks.backup new")
    assert "'shop.tasks.backup'" in maintenance("pause", "--task", "backup", "--for", "1h").out
    assert maintenance("resume", "--task", "backup").code == 0
    assert "'crm.tasks.sync' or 'shop.tasks.sync'" in maintenance("why", "sync").error


@pytest.mark.parametrize("pattern", ["tenant-*", "tenant-{tenant}"])
def test_a_pattern_cannot_be_paused(stage, pattern):
    stage.task("export", lambda tenant: None, lease="tenant-{tenant}")
    assert "is a pattern" in maintenance("pause", "--lease", pattern, "--for", "1h").error
    assert maintenance("pause", "--lease", "tenant-8", "--for", "1h").code == 0


def test_a_task_module_that_cannot_be_imported_is_unknown_and_stops_no_command(stage, monkeypatch):
    monkeypatch.setattr(discovery, "_import_task_modules", lambda: __import__("not_installed"))
    stage.call(stage.task("backup"))
    code, out, _ = maintenance("check")
    assert (code, "ModuleNotFoundError" in out) == (3, True)
    assert maintenance("check", "--task", "backup").code == 0
    assert [
        maintenance(*words).code for words in (["sweep"], ["pause", "--all", "--for", "1m"])
    ] == [0, 0]


def test_the_holders_celery_id_is_shown_for_revoking_it(stage):
    held = stage.start(stage.task("reindex", max_hold=1))
    stage.pass_time(2)
    assert held.result.id in maintenance("why", "reindex").out
    (lease,) = json.loads(maintenance("status", "--format", "json").out)["leases"]
    assert lease["holders"][0]["task_id"] == held.result.id


def test_run_never_counts_as_a_celery_tasks_success(stage):
    stage.call(stage.task("nightly", lambda: 1 / 0, lease=None))
    assert maintenance("run", "--lease", "nightly", "--", "true").code == 0
    assert maintenance("run", "--lease", "x", "--name", "nightly", "--", "true").code == 125
    assert [maintenance("check", "--task", name).code for name in ("nightly", "run:true")] == [2, 0]
