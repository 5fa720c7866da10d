import re
import sys

import pytest
from celery import Celery
from django.core.checks import run_checks
from django.db import connection

from maintenance import LeasedTask, checks, shared
from maintenance.celery import apps as celery_apps
from maintenance.checks import check_project
from maintenance.conf import config
from tests.harness.environment import REPOSITORY

from .watched import SECRET

DATABASE_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"


@pytest.fixture(autouse=True)
def app(monkeypatch):
    """No test here may touch the database."""
    app = Celery("checked", set_as_current=False, fixups=[])
    monkeypatch.setattr(celery_apps, "loaded", lambda: [app])
    return app


def body(tenant=1):
    pass


def add_task(app, name="backup", **options):
    app.task(body, name=name, shared=False, **{"base": LeasedTask, **options})


def found():
    return run_checks(tags=["maintenance"])


def only(code):
    (message,) = found()
    assert message.id == f"maintenance.{code}"
    assert message.is_serious() == code.startswith("E")
    assert message.hint.endswith(f"docs/monitoring.md#{code.lower()}.")
    return f"{message.msg} {message.hint}"


def test_a_sound_project_has_nothing_to_report(app, settings):
    settings.MAINTENANCE = {"NOTIFY": "json://127.0.0.1/hook", "TASKS": {"theirs": {}}}
    add_task(app, lease="tenant-{tenant}", max_retries=3, time_limit=9, rate_limit="1/m")
    app.task(body, name="theirs", shared=False)
    assert found() == []


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ([], "must be a dict"),
        ({"MAX_WIAT": 1}, "Did you mean 'MAX_WAIT'?"),
        ({"SLOTS": {"io": 0}}, "1 or more"),
        ({"RATES": "20/s"}, "a dict of lease names and rates"),
        ({"TASKS": {"backup": {"lease": shared(["a"])}}}, "backup: shared() takes one lease name"),
        ({"DATABASE": "other"}, "not a known database alias"),
        ({"TASKS": {"backup": {"max_wait": "1h"}}}, "backup: max_wait must be"),
        ({"NOTIFY": SECRET}, "an Apprise URL"),
    ],
)
def test_a_wrong_setting(settings, setting, says):
    settings.MAINTENANCE = setting
    assert says in only("E001")
    assert SECRET not in only("E001")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"max_wait": 0}, "max_wait must be"),
        ({"lease": "t-{tennant}"}, "{tennant}"),
        ({"lease": shared("t-{tennant}")}, "{tennant}"),
        ({"lease": shared("")}, "Task backup: A shared lease name cannot be blank."),
        ({"lease": shared(["a"])}, "Task backup: shared() takes one lease name, not list."),
        ({"lease": ["a", shared(None)]}, "shared() takes one lease name, not NoneType."),
        ({"lease": [shared("db"), "db"]}, "lease lists 'db' both shared and plain"),
        ({"lease": [shared("db"), shared("db")]}, "lease lists 'db' more than once"),
        ({"stay_in_window": True}, "Task backup: stay_in_window needs a window."),
        ({"stay_in_window": "yes"}, "stay_in_window must be True or False, not 'yes'."),
    ],
)
def test_wrong_task_options(app, options, says):
    add_task(app, **options)
    app.conf.beat_schedule = {"nightly": {"task": "backup", "schedule": 60}}
    assert says in only("E002")


@pytest.mark.parametrize(
    ("typed", "rate"),
    [
        ("20/s", (20, 1)),
        (20, (20, 1)),
        ("20", (20, 1)),
        ("100/m", (100, 60)),
        ("100/MIN", (100, 60)),
        (" 20 / Second", (20, 1)),
        ("1000 per hour ", (1000, 3600)),
        ("500/15m", (500, 900)),
        ("5/day", (5, 86400)),
        ("2.5/s", (2, 1)),
        (0.5, (1, 2)),
        (None, None),
    ],
)
def test_a_rate_as_people_type_it(settings, typed, rate):
    settings.MAINTENANCE = {"RATES": {"api": typed}}
    assert (found(), config().rate_of("api")) == ([], rate)


@pytest.mark.parametrize(
    "typed",
    [
        "100/M",
        "0/s",
        0,
        "-1/s",
        True,
        float("nan"),
        float("inf"),
        "",
        "20/",
        "20/0s",
        "5/month",
        [20],
    ],
)
def test_a_wrong_rate(settings, typed):
    settings.MAINTENANCE = {"RATES": {"api": typed}}
    assert f"MAINTENANCE['RATES']: 'api': {typed!r} " in only("E001")


@pytest.mark.parametrize("typed", ["github-apii", "GitHub-API", "github-api "])
def test_a_misspelt_name_in_rates(app, settings, typed):
    add_task(app, lease=shared("github-api"))
    settings.MAINTENANCE = {"RATES": {typed: "1/s", "deploy": 1, "github-ap?": 1}}
    assert f"{typed!r}, which no task declares. Did you mean 'github-api'?" in only("W006")


def test_an_unsupported_database(monkeypatch):
    monkeypatch.setattr(connection, "vendor", "oracle")
    assert "this database is oracle" in only("E003")


def test_apprise_is_missing(settings, monkeypatch):
    settings.MAINTENANCE = {"NOTIFY": f"json://127.0.0.1/{SECRET}"}
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "`apprise` extra" in only("E004")


def test_a_url_that_apprise_refuses_is_not_quoted(settings, caplog):
    caplog.set_level(1)
    settings.MAINTENANCE = {"NOTIFY": ["json://127.0.0.1/hook", f"nosuch://{SECRET}"]}
    assert "NOTIFY[1]" in only("E005")
    assert SECRET not in only("E005") + caplog.text


def test_a_listed_task_that_does_not_exist(app, settings):
    add_task(app)
    settings.MAINTENANCE = {"TASKS": {"bakcup": {}}}
    assert "Did you mean 'backup'?" in only("W001")


@pytest.mark.parametrize(
    ("scheduler", "options", "seen"),
    [
        ("celery.beat:PersistentScheduler", {}, False),
        ("no.such:Scheduler", {}, False),
        ("celery.beat:PersistentScheduler", {"stale_after": 600}, True),
        (DATABASE_SCHEDULER, {}, True),
        ("django", {}, True),
    ],
)
def test_a_schedule_that_status_cannot_see(app, scheduler, options, seen):
    if scheduler in (DATABASE_SCHEDULER, "django"):
        pytest.importorskip("django_celery_beat")
    add_task(app, **options)
    app.conf.beat_scheduler = scheduler
    app.conf.beat_schedule = {name: {"task": name, "schedule": 60} for name in ("backup", "plain")}
    assert [message.id for message in found()] == ([] if seen else ["maintenance.W002"])


def test_a_misspelt_option(app):
    add_task(app, max_wiat=60)
    assert "Did you mean `max_wait`?" in only("W003")


def test_a_lease_without_the_base_class(app):
    add_task(app, base=None, lease="heavy")
    assert "base=LeasedTask" in only("W003")


def test_no_admins_to_mail(settings):
    settings.MAINTENANCE, settings.ADMINS = {"NOTIFY": "admins"}, []
    assert "ADMINS is empty" in only("W004")


def test_every_check_is_in_the_manual():
    source = (REPOSITORY / checks.__file__).read_text()
    manual = (REPOSITORY / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r'"([EW]\d{3})"', source)) == set(re.findall(r"#### (\w+)", manual))


def test_a_task_module_that_cannot_be_imported_stops_no_command(new_site):
    done = new_site("no.such.tasks", migrate=False).manage("check")
    assert "maintenance.W005" in done.stderr


def test_a_project_without_a_database_or_beat_is_checked_and_its_worker_starts(new_site):
    settings = {
        "DATABASES": {},
        "INSTALLED_APPS": ["maintenance", "tests.harness.inside"],
        "ROOT_URLCONF": None,
        "MAINTENANCE": {"SWEEP": False},
        "CELERY_BEAT_SCHEDULE": {"nightly": {"task": "backup", "schedule": 60}},
    }
    site = new_site("tests.operator.alerting_tasks", settings=settings, migrate=False)
    assert re.findall(r"maintenance\.[EW]\d+", site.manage("check").stderr) == ["maintenance.W002"]
    assert site.worker(pool="solo").stop() == 0


def test_a_misspelt_name_in_slots(stage, settings):
    stage.task("backup")
    settings.MAINTENANCE = {"SLOTS": {"havy": 2, "deploy": 2, "heav*": 2}}
    assert [(m.id, "'havy'" in m.msg) for m in check_project()] == [("maintenance.W006", True)]
