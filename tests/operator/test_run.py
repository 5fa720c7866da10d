import signal
import sys

import psutil
import pytest

from .command_tools import maintenance

RUN = ["-m", "django", "maintenance", "run", "--lease", "heavy"]
# Both ignore SIGTERM, and the child leaves the process group.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    print("ready", flush=True)
time.sleep(170)
"""


def start(site, name, *options, program=("sh", "-c", "echo ready; exec sleep 170")):
    return site.spawn(name, [*RUN, "--name", name, *options, "--", *program])


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("program", "code"), [(["sh", "-c", "exit 7"], 7), (["./missing"], 127)])
def test_a_non_zero_exit_is_passed_on_and_is_a_failed_run(new_site, program, code):
    site = new_site()
    assert start(site, "dump", program=program).wait() == code
    assert site.task_status("dump")["state"] == "failing"


def test_waiting_giving_up_dying_and_signals(new_site):
    site = new_site()
    holder = start(site, "holder")
    holder.wait_for_log("ready")
    dead = start(site, "dead", "--wait", "5m")
    dead.wait_for_log("held by holder")
    impatient = start(site, "impatient")
    patient = start(site, "patient", "--wait", "5m", program=["echo", "$HOME;"])
    assert impatient.wait() == 75
    assert "ready" not in impatient.log
    patient.wait_for_log("Waiting up to 5 min for 'heavy'")
    dead.kill()
    assert holder.stop() == 128 + signal.SIGTERM
    assert patient.wait() == 0
    assert patient.log.endswith("$HOME;\n")


@pytest.mark.parametrize("blow", ["release", "kill", "kill its supervisor"])
def test_the_program_and_its_children_are_stopped(new_site, blow):
    site = new_site()
    run = start(site, "dump", "--kill-after", "0.2", program=[sys.executable, "-c", STUBBORN])
    run.wait_for_log("ready")
    processes = run.children()
    assert len(processes) == 3
    if blow == "kill":
        run.signal(signal.SIGKILL)
    elif blow == "kill its supervisor":
        processes[0].kill()
    else:
        fence = site.status()["leases"][0]["holders"][0]["fence"]
        site.manage("maintenance", "release", "heavy", "--fence", str(fence))
    assert run.wait() == {"kill": -signal.SIGKILL, "release": 76}.get(blow, 128 + signal.SIGKILL)
    site.wait_until(lambda: not any(map(alive, processes)), "the program's processes to end")
    assert "Traceback" not in run.log


def test_a_command_re_enters_the_hold_only_while_it_lasts(new_site):
    site = new_site()
    inner = [sys.executable, *RUN, "--name", "inner", "--", "printenv", "MAINTENANCE_HOLD"]
    outer = start(site, "outer", program=inner)
    assert outer.wait() == 0
    assert "/" in outer.log
    start(site, "holder").wait_for_log("ready")
    late = site.spawn("late", inner[1:], env={"MAINTENANCE_HOLD": outer.log.strip()})
    assert late.wait() == 75


def test_shared_programs_run_together_and_cannot_take_the_plain_lease_within(new_site):
    site, sharing = new_site(), [*RUN[:-2], "--shared", "heavy"]
    reader = site.spawn("reader", [*sharing, "--", "sh", "-c", "echo ready; exec sleep 170"])
    reader.wait_for_log("ready")
    inner = [sys.executable, *RUN, "--wait", "5m", "--", "true"]
    upgrade = site.spawn("upgrade", [*sharing, "--", *inner])
    assert upgrade.wait() == 125
    assert "cannot take 'heavy' inside a hold that shares it" in upgrade.log
    dump = start(site, "dump", "--wait", "5m", program=["true"])
    dump.wait_for_log("`heavy` is held shared by run:sh")
    reader.stop()
    assert dump.wait() == 0


def test_a_rate_counts_a_program_once_with_the_commands_within_it(new_site):
    site = new_site(settings={"MAINTENANCE": {"RATES": {"heavy": "1/h"}}})
    assert start(site, "outer", program=[sys.executable, *RUN, "--", "true"]).wait() == 0
    late = start(site, "late", "--wait", "0.1")
    assert late.wait() == 75
    assert "RATES allows `heavy` 1 start per hour, with 1 used." in late.log


@pytest.mark.parametrize(
    ("leases", "says"),
    [
        ([], "Give either --no-lease, or leases"),
        (["--shared", "db", "--no-lease"], "Give either --no-lease, or leases"),
        (["--lease", "db", "--shared", "db"], "lease lists 'db' both shared and plain"),
        (["--shared", " "], "A shared lease name cannot be blank."),
    ],
)
def test_wrong_leases_are_named(stage, leases, says):
    done = maintenance("run", *leases, "--", "true")
    assert (done.code, says in done.error) == (125, True)


# Runs its arguments on a terminal, and types Ctrl-C there once they are ready.
TYPIST = """
import os, pty, sys
def read(terminal):
    shown = os.read(terminal, 1024)
    if b"ready" in shown:
        os.write(terminal, b"\\x03")
    return shown
sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:], read)))
"""
COUNTS_INTERRUPTS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
sys.exit(42 if signal.sigtimedwait([signal.SIGINT], 1) else 41)
"""


def test_ctrl_c_on_a_terminal_reaches_the_program_once(new_site):
    site, python = new_site(), sys.executable
    run = site.spawn("run", ["-c", TYPIST, python, *RUN, "--", python, "-c", COUNTS_INTERRUPTS])
    assert run.wait() == 41
    assert site.status()["leases"] == []
