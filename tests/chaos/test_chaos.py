"""A short chaos run, and proof that its checker notices a build that breaks a promise."""

import shutil

import pytest

from tests.chaos import draining, faults, workload
from tests.chaos.report import report
from tests.chaos.run import run
from tests.harness.environment import REPOSITORY

pytestmark = [pytest.mark.servers("redis-server"), pytest.mark.timeout(600)]

#: By the promise it breaks: code that is appended to modules in a copy of the package.
SABOTAGE = {
    "slots": {"conf.py": "Config.slots_of = lambda self, lease: 4"},
    "rates": {"conf.py": "Config.rate_of = lambda self, lease: None"},
    "fences": {"store/locks.py": "Locks.store_counter = lambda *_: None"},
    "no lost call": {
        "rules/endings.py": "def _step_aside(decision, call, _): decision.calls.remove(call)"
    },
    "once": {
        "celery/messages.py": "def send_again(*a, once=send_again): once(*a); once(*a)",
        "rules/arrivals.py": "def is_copy(*_): return False",
    },
    "streaks": {"rules/streaks.py": "def _oldest_wait(*_): return None"},
    "cursors": {"store/holds.py": "def read_cursor(call, r=read_cursor): return r(call) or '1'"},
    "drained": {"rules/backlog.py": "def rising(*_): return []"},
    "history": {"runtime/run.py": "def ending_of(_): return Ending(Result.SUCCEEDED)"},
}
#: Crowds a few leases, so that a hundred calls are sure to meet each kind of sabotage.
CROWDED = {"download": 5, "archive": 5, "hesitant": 2, "broken": 2, "flaky": 1, "sync": 1}


def test_short_run_breaks_no_promise(tmp_path, monkeypatch):
    monkeypatch.setitem(workload.SHARES, "sync", 0.7)  # So that so few calls are sure to yield.
    outcome = run(seed=1, calls=2000, faults=30, kills=1, keep=tmp_path)
    print(report(outcome))

    assert list(outcome.verdict.violations) == []
    # Or the checker would have had nothing to check.
    assert outcome.faults.keys() == faults.SHARES.keys()
    assert outcome.evidence.events["deferred"]
    assert outcome.verdict.fates["parked", "ran to its end and succeeded"]
    results = {hold.result for hold in outcome.evidence.holds}
    assert results >= {"succeeded", "failed", "lost", "retried", "yielded", "deferred"}


@pytest.mark.parametrize("promise", [None, *SABOTAGE])
def test_checker_catches_a_broken_build_and_passes_a_sound_one(tmp_path, monkeypatch, promise):
    shutil.copytree(REPOSITORY / "maintenance", tmp_path / "maintenance")
    for module, code in SABOTAGE.get(promise, {}).items():
        with (tmp_path / "maintenance" / module).open("a") as source:
            source.write(f"\n{code}\n")
    monkeypatch.setattr(workload, "SHARES", {"fetch": 1} if promise == "rates" else CROWDED)
    monkeypatch.setattr(workload, "MEAN_SECONDS", 0.05)
    # A decision looks at no backlog of a task without a streak, so both of these strand calls.
    if promise in ("drained", "streaks"):
        monkeypatch.setattr(draining, "PATIENCE", 3)

    outcome = run(seed=1, calls=100, faults=0, env={"PYTHONPATH": f"{tmp_path}:{REPOSITORY}"})

    broken = outcome.verdict.violations
    assert promise in broken if promise else not broken, report(outcome)
