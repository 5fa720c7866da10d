"""`maintenance pause TARGET -- PROGRAM`."""

import signal
import sys

import pytest

from maintenance import models
from maintenance.operations import deploys
from maintenance.rules.records import Scope
from maintenance.status.current import read_status
from maintenance.store import sweeping
from maintenance.store.auditing import Operator
from tests.harness import wait_until

from .command_tools import maintenance
from .test_run import alive

MAINTENANCE = ["-m", "django", "maintenance"]
SLEEPER = ["sh", "-c", "echo ready; exec sleep 170"]
ADA = Operator("ada", "")


def until_gate(name):
    return ["sh", "-c", f"echo {name} began; until [ -e gates/{name} ]; do sleep 0.05; done"]


def _pauses():
    status = read_status()
    return [pause.ends_at - status.now for pause in status.pauses]


@pytest.mark.parametrize(
    ("program", "code"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill $$"], 128 + signal.SIGTERM),
        (["/"], 126),
        (["./missing"], 127),
    ],
)
def test_the_exit_code_is_the_program_s_and_the_pause_ends(stage, program, code):
    assert maintenance("pause", "--all", "--wait", "--", *program) == (code, "", "")
    assert _pauses() == []
    assert [action.verb for action in models.Action.objects.order_by("pk")] == ["pause", "resume"]


def test_a_stray_word_is_not_run_as_a_program(stage):
    done = maintenance("pause", "--all", "--for", "2", "hours")
    assert (done.code, "after `--`" in done.error) == (2, True)
    assert not models.Action.objects.exists()


@pytest.mark.parametrize("limit", ["--wait", "--for"])
def test_giving_up_starts_no_program_and_ends_the_pause(stage, tmp_path, limit):
    stage.start(stage.task("holder"))
    mark = tmp_path / "ran"
    assert maintenance("pause", "--all", limit, "0.1", "--", "touch", str(mark)).code == 75
    assert (mark.exists(), _pauses()) == (False, [])


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_colleague_s_pause_is_left_alone(stage, when):
    if when == "before":
        maintenance("pause", "--all", "--for", "1h")
    with deploys.paused(Scope.ALL, "", None, ADA, "deploy"):
        if when == "during":
            maintenance("pause", "--all", "--for", "1h")
        call = stage.call(stage.task("sync"))
        assert len(_pauses()) == 2
    stage.work()
    assert (call.state, _pauses()) == ("DEFERRED", [pytest.approx(3600, abs=100)])


def test_the_pause_is_renewed_while_the_program_runs(stage, monkeypatch):
    monkeypatch.setattr(deploys, "_RENEWED_SECONDS", 5)
    with deploys.paused(Scope.ALL, "", None, ADA, "deploy") as pause:
        wait_until(lambda: models.Pause.objects.get().ends_at > pause.ends_at, "a renewal")


def test_a_signal_just_after_the_pause_has_committed_ends_it(stage, monkeypatch):
    def interrupted():
        monkeypatch.undo()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(sweeping, "sweep_calls", interrupted)
    assert maintenance("pause", "--all", "--for", "1h", "--", "true").code == 128 + signal.SIGTERM
    assert _pauses() == []


def test_it_waits_for_runs_and_then_holds_back_all_but_its_own_steps(new_site):
    site = new_site("tests.e2e.tasks")
    site.worker()
    site.wait_for_event("start", id=site.send("blocker", ["blocker"]))
    parked = site.send("backup")
    site.wait_for_state(parked, "DEFERRED")
    step = [sys.executable, *MAINTENANCE, "run", "--lease", "heavy", "--", *until_gate("step")]
    inner = [sys.executable, *MAINTENANCE, "pause", "--lease", "heavy", "--", *step]
    deploy = site.spawn("deploy", [*MAINTENANCE, "pause", "--all", "--", *inner])
    deploy.wait_for_log("Waiting for that work to end.")
    assert "step began" not in deploy.log

    site.open_gate("blocker")
    deploy.wait_for_log("step began")
    other = site.manage("maintenance", "run", "--lease", "other", "--", "true", check=False)
    assert (other.returncode, site.state(parked)) == (75, "DEFERRED")

    site.open_gate("step")
    assert deploy.wait() == 0
    assert site.result(parked) == "backed up"
    assert site.call(_pauses) == []


def test_signals_and_a_kill(new_site):
    site = new_site()
    pause = [*MAINTENANCE, "pause", "--all", "--", *SLEEPER]
    # Under a hold of its own, which it must not wait for.
    holder = site.spawn(
        "holder", [*MAINTENANCE, "run", "--lease", "x", "--", sys.executable, *pause]
    )
    holder.wait_for_log("ready")
    waiting = site.spawn("waiting", pause)
    waiting.wait_for_log("Waiting for that work to end.")
    assert waiting.stop() == 128 + signal.SIGTERM
    assert ("ready" in waiting.log, len(site.call(_pauses))) == (False, 1)
    assert holder.stop() == 128 + signal.SIGTERM
    assert site.call(_pauses) == []

    killed = site.spawn("killed", pause)
    killed.wait_for_log("ready")
    processes = killed.children()
    killed.signal(signal.SIGKILL)
    site.wait_until(lambda: not any(map(alive, processes)), "the program to be stopped")
    [seconds_left] = site.call(_pauses)
    assert seconds_left <= 300
