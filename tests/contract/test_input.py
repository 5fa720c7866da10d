"""Limits, odd names, wrong options and messages that cannot be decoded."""

import pickle
import time
import tracemalloc
from datetime import date, timedelta

import pytest
from celery.schedules import crontab
from django.core.exceptions import ImproperlyConfigured

from maintenance import Defer, Deferred, current_hold, hold
from maintenance.models import Call, Deferral, Message
from maintenance.rules.limits import LimitError
from maintenance.rules.options import options_from
from maintenance.status.current import read_status
from maintenance.status.diagnosis import diagnose

from .stage import state, streak

pytestmark = pytest.mark.django_db(transaction=True)
ALIKE = ["job", "JOB", "jöb", "job ", "jo\u0308b", "🔒", "🔑", 'it\'s \\ "100%s" ?;--', "j" * 200]


def test_names_that_only_look_alike_are_different_leases_and_streaks(stage):
    for name in ALIKE:
        stage.start(stage.task(f"holder {ALIKE.index(name)}", lease=name))
    for name in ALIKE:
        with pytest.raises(Deferred), hold(name, name=name):
            pass
    assert sorted(Deferral.objects.values_list("task_name", "blocked_by", "count")) == sorted(
        (name, f"holder {number}", 1) for number, name in enumerate(ALIKE)
    )
    held = {lease.name for lease in read_status().leases if lease.holders}
    assert held == set(ALIKE)


@pytest.mark.parametrize(
    ("lease", "error", "message"),
    [
        ("x" * 201, LimitError, "200 per name"),
        ("x" * 50_000_000, LimitError, "200 per name"),
        ([str(number) for number in range(33)], LimitError, "32 per call"),
        (["x"] * 1_000_000, LimitError, "32 per call"),
        ("  ", ValueError, "blank"),
        ("a\0b", ValueError, "NUL"),
        ("\ud800", ValueError, "surrogate"),
        (7, TypeError, "must be a string"),
    ],
    ids=lambda value: str(value)[:12].encode("unicode_escape").decode(),
)
def test_a_bad_lease_is_refused_without_work_in_proportion_to_it(lease, error, message):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message), hold(lease):
            pass
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_thirty_two_leases_are_taken_together():
    with hold([f"{number:0200}" for number in range(32)]) as held:
        assert len(held.leases) == 32


def test_a_name_from_arguments_that_is_too_long_fails_the_call_without_showing_it(stage):
    sync = stage.task("sync", lambda key: key, lease="tenant-{key}")
    result = stage.call(sync, "s3cret" * 40)
    assert (result.state, state("sync")) == ("FAILURE", "failing")
    assert "200 per name" in str(result.info)
    assert "s3cret" not in str(result.info)
    stage.call(sync, "short")
    assert state("sync") == "ok"


def test_a_call_over_a_megabyte_runs_but_cannot_be_parked(stage):
    backup = stage.task("backup")
    assert stage.call(backup, "x" * 2_000_000).state == "SUCCESS"
    holder = stage.start(stage.task("sync"))
    too_large, fits = stage.call(backup, "x" * 2_000_000), stage.call(backup, "x" * 1_000_000)
    assert (too_large.state, state("backup")) == ("FAILURE", "failing")
    assert "1 MB per parked call" in str(too_large.info)
    holder.end()
    stage.work()
    assert fits.state == "SUCCESS"


def test_a_run_too_large_to_park_fails_and_frees_its_lease(stage):
    def body(_):
        raise Defer("later")

    result = stage.call(stage.task("backup", body), "x" * 2_000_000)
    assert ("1 MB" in str(result.info), Call.objects.count()) == (True, 0)


def test_the_million_and_first_waiting_call_fails(stage):
    backup = stage.task("backup")
    stage.start(stage.task("sync"))
    stage.tick(backup)
    Deferral.objects.update(waiting=999_999)
    last, one_more, tick = stage.call(backup), stage.call(backup), stage.tick(backup)
    assert [result.state for result in (last, one_more, tick)] == [
        "DEFERRED",
        "FAILURE",
        "DEFERRED",
    ]
    assert "1,000,000 waiting calls per task" in str(one_more.info)


@pytest.mark.parametrize(
    ("cursor", "error", "message"),
    [("x" * 65_535, LimitError, "64 KB"), (object(), TypeError, "must be JSON")],
    ids=["large", "not JSON"],
)
def test_a_bad_cursor_is_refused_and_the_last_one_kept(stage, cursor, error, message):
    def body():
        current_hold().checkpoint("x" * 65_534)
        with pytest.raises(error, match=message):
            current_hold().checkpoint(cursor)
        return len(current_hold().cursor)

    assert stage.call(stage.task("sync", body)).get() == 65_534


def thirtieth_of_february():
    window = crontab(day_of_month=30)
    window.month_of_year = {2}  # Celery 5.7 refuses it in the constructor, and 5.6 does not
    return window


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lease": "tenant-{tenant}"}, "{tenant}, which is not an argument"),
        ({"lease": "tenant-{"}, "Single '{'"),
        ({"max_wait": "10m"}, "max_wait must be a number of seconds or a timedelta"),
        ({"max_hold": -1}, "max_hold must be more than zero"),
        ({"stale_after": float("nan")}, "stale_after must be"),
        ({"lease_ttl": timedelta(milliseconds=5)}, "at least 1 second"),
        ({"merge": "yes"}, "True or False"),
        ({"window": "0 2 * * *"}, "must be a celery.schedules.crontab"),
        ({"window": thirtieth_of_february()}, "never opens"),
    ],
)
def test_a_wrong_option_names_the_task_and_the_cause(stage, options, message):
    task = stage.task("sync", lambda tenant_id=1: None, **options)
    with pytest.raises(ImproperlyConfigured, match="Task sync") as refused:
        task()
    assert message in str(refused.value)
    assert state("sync") == "unknown"


def test_a_template_is_filled_however_the_argument_is_passed(stage):
    sync = stage.task(
        "sync", lambda tenant, region="eu": current_hold().leases, lease=["{region}", "t-{tenant}"]
    )
    assert sync(1) == sync(tenant=1) == sync(1, "eu") == ("eu", "t-1")


def test_settings_give_defaults_and_override_a_tasks_own_options(stage, settings):
    settings.MAINTENANCE = {"MAX_WAIT": 5, "MAX_HOLD": 6, "TASKS": {"sync": {"lease_ttl": 8}}}
    stage.start(stage.task("sync", max_hold=7))
    options = options_from(Call.objects.get().options)
    assert (options.max_wait, options.max_hold, options.lease_ttl) == (5, 7, 8)


class Tripwire:
    def __reduce__(self):
        return (time.sleep, ("never unpickle this",))


def test_arguments_that_came_by_pickle_stay_as_they_were(new_stage):
    stage, seen = new_stage(accept_content=["json", "pickle"]), []
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("report", seen.append), {(1, 2): {date(2027, 1, 2)}}, serializer="pickle")
    holder.end()
    stage.work()
    assert seen == [{(1, 2): {date(2027, 1, 2)}}]


@pytest.mark.parametrize(
    "damage",
    [
        {"body": b"{not json"},
        {"body": b"42"},
        {
            "content_type": "application/x-python-serialize",
            "content_encoding": "binary",
            "body": pickle.dumps([[Tripwire()], {}, {}]),
        },
    ],
    ids=["garbage", "wrong shape", "pickle"],
)
def test_a_call_that_cannot_be_decoded_blocks_nobody_and_is_shown(stage, monkeypatch, damage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup", max_wait=1))
    Message.objects.update(**damage)
    stage.call(stage.task("reindex"))
    unpickled = []
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", unpickled.append)
        holder.end()
    stage.work()
    assert "never unpickle this" not in unpickled
    assert (stage.runs, streak("backup").reason) == (["sync", "reindex"], "undecodable")
    status = read_status()
    assert "cannot be decoded" in " ".join(diagnose(status, status.task("backup")))
