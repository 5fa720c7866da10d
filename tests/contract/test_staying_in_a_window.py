import os
import threading

import pytest
from celery.schedules import crontab
from django.db import connections

from maintenance import Deferred, current_hold, hold
from maintenance.models import Run
from tests.harness.waiting import wait_until
from tests.operator.command_tools import maintenance

from .stage import LONG_TTL, state, streak
from .test_pauses_and_windows import move_to

NIGHT = {"window": crontab(hour="22-23,0-4"), "stay_in_window": True}
HOUR = 3600


@pytest.fixture(autouse=True)
def _an_hour_and_a_half_before_dawn(stage):
    move_to(stage, "2031-01-10T03:30Z")


@pytest.fixture
def units():
    return []


@pytest.fixture
def hourly_units(stage, units):
    def body():
        for unit in range(current_hold().cursor or 0, 4):
            units.append(unit)
            stage.pass_time(HOUR, sweep=False)
            current_hold().checkpoint(unit + 1)

    return body


def endings():
    return list(Run.objects.order_by("ended_at").values_list("result", "error"))


def test_a_task_steps_aside_at_dawn_and_resumes_the_next_night(stage, units, hourly_units):
    result = stage.call(stage.task("reindex", hourly_units, time_slice=10**6, **NIGHT))
    assert (units, result.state) == ([0, 1], "DEFERRED")
    assert stage.call(stage.task("backup")).state == "SUCCESS"
    move_to(stage, "2031-01-10T21:59Z")
    assert (stage.messages(), state("reindex")) == ([], "waiting")
    assert streak("reindex").reason == "outside-window"
    stage.pass_time(61)
    stage.work()
    assert (units, result.state) == ([0, 1, 2, 3], "SUCCESS")
    assert endings() == [("yielded", "window closed"), ("succeeded", ""), ("succeeded", "")]


def test_without_the_option_a_run_goes_on(stage, units, hourly_units):
    result = stage.call(stage.task("reindex", hourly_units, window=NIGHT["window"]))
    assert (units, result.state) == ([0, 1, 2, 3], "SUCCESS")


def test_as_a_default_it_leaves_tasks_without_a_window_alone(stage, settings, units, hourly_units):
    settings.MAINTENANCE = {"STAY_IN_WINDOW": True}
    assert (
        stage.call(stage.task("reindex", hourly_units, window=NIGHT["window"])).state == "DEFERRED"
    )
    assert stage.call(stage.task("sync", hourly_units)).state == "SUCCESS"


@pytest.mark.parametrize("block", [True, False])
def test_a_block_or_a_direct_call_ends_with_deferred(stage, units, hourly_units, block):
    def in_a_block():
        with hold("heavy", name="reindex", lease_ttl=LONG_TTL, **NIGHT):
            hourly_units()

    with pytest.raises(Deferred, match="outside-window"):
        (in_a_block if block else stage.task("reindex", hourly_units, **NIGHT))()
    assert (units, endings()) == ([0, 1], [("deferred", "window closed")])
    assert state("reindex") == "waiting"
    assert stage.call(stage.task("backup")).state == "SUCCESS"


def test_a_block_in_a_task_parks_the_task_until_the_window_opens(stage, units, hourly_units):
    def body():
        with hold("index", lease_ttl=LONG_TTL, **NIGHT):
            hourly_units()

    result = stage.call(stage.task("reindex", body))
    assert (units, result.info["reason"]) == ([0, 1], "outside-window")
    move_to(stage, "2031-01-10T22:01Z")
    stage.work()
    assert (units, result.state) == ([0, 1, 2, 3], "SUCCESS")


def test_a_block_needs_a_window():
    with pytest.raises(ValueError, match="stay_in_window needs a window"):
        hold("heavy", stay_in_window=True)


def run_until_dawn(stage, folder, script, *options):
    """The window closes once the script has made the file `ready`."""

    def dawn():
        wait_until((folder / "ready").exists, "the program to start")
        stage.pass_time(2 * HOUR, sweep=False)
        connections.close_all()

    clock = threading.Thread(target=dawn)
    clock.start()
    window = ["--window", "22:00-05:00", "--lease-ttl", "30d", "--kill-after", "0", *options]
    program = ["sh", "-c", f"cd '{folder}'; {script}"]
    try:
        return maintenance("run", "--lease", "heavy", "--name", "dump", *window, "--", *program)
    finally:
        clock.join()


TIDY = "trap 'sleep 0.3; touch tidied; exit 0' TERM; touch ready; while :; do sleep 0.05; done"


@pytest.mark.parametrize(("script", "code"), [(TIDY, 0), (f"({TIDY}) & wait", 143)])
def test_a_program_is_asked_to_end_and_is_never_killed(stage, tmp_path, script, code):
    done = run_until_dawn(stage, tmp_path, script, "--stay-in-window")
    assert done.code == 75
    assert done.error == f"The window closed, and the program ended with exit code {code}."
    assert (tmp_path / "tidied").exists()
    assert (endings(), state("dump")) == ([("deferred", "window closed")], "waiting")


def test_a_signal_to_run_still_ends_children_that_ignore_the_closing(stage, tmp_path):
    parent_ended = "while kill -0 $$ 2>/dev/null; do sleep 0.05; done"
    child = f"trap '' TERM; touch ready; {parent_ended}; kill {os.getpid()}; sleep 20; touch late"
    done = run_until_dawn(stage, tmp_path, f"({child}) & wait", "--stay-in-window")
    assert (done.code, (tmp_path / "late").exists()) == (75, False)


def test_a_program_is_stopped_only_on_request_whatever_the_default(stage, settings, tmp_path):
    settings.MAINTENANCE = {"STAY_IN_WINDOW": True}
    assert run_until_dawn(stage, tmp_path, "touch ready; sleep 1.5").code == 0


@pytest.mark.parametrize(
    ("window", "code"),
    [
        ("22:00-05:00", 0),
        (" 3:00 - 4:00", 0),
        ("00:00-24:00", 0),
        ("22:00-03:00", 75),
        ("* 22-23,0-4 * * *", 0),
        ("* * 10 1 FRI", 0),
        ("* * * * sat,sun", 75),
    ],
)
def test_a_program_starts_only_in_its_window(window, code):
    done = maintenance("run", "--lease", "heavy", "--window", window, "--", "true")
    assert (done.code, "outside-window" in done.error) == (code, bool(code))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--window", "22:30-05:00"], "whole hours"),
        (["--window", "05:00-05:00"], "whole hours"),
        (["--window", "* 25 * * *"], "'* 25 * * *' is not a window"),
        (["--window", "* 1,,2 * * *"], "is not a window"),
        (["--window", "* * 30 2 *"], "never"),
        (["--stay-in-window"], "needs a window"),
    ],
)
def test_a_wrong_window_is_named(options, says):
    assert says in maintenance("run", "--lease", "heavy", *options, "--", "true").error
