import pytest

from maintenance.rules import jobs
from maintenance.rules.options import Options
from maintenance.rules.records import JobState, Pause, Scope
from maintenance.rules.schedules import Schedule
from maintenance.rules.spec import Spec
from maintenance.rules.states import Facts, WaitingWork, findings
from maintenance.rules.window import window_text

from .examples import running

HOUR, DAY = 3600, 86400
NOW = 20_000 * DAY + 12 * HOUR  # noon, UTC
SPEC = Spec("backup", Options(max_wait=600), leases=("heavy",))
STALE_AFTER_A_DAY = SPEC._replace(options=Options(max_wait=600, stale_after=DAY))
FROM_TWO_TO_HALF_PAST = window_text("UTC", range(30), [2], range(7), range(1, 32), range(1, 13))


def wait(seconds, lease="heavy", window="", max_wait=600):
    return WaitingWork((lease,), NOW - seconds, Options(max_wait=max_wait, window=window), 1)


def hold(seconds, expires_in=60):
    return running("backup", ("heavy",), NOW - seconds, NOW + expires_in)


def job_state(lease="heavy", **fields):
    return JobState(
        job=jobs.of_leases("backup", (lease,)), task="backup", lease_set=(lease,), **fields
    )


def pause(since, left, scope=Scope.TASK, name="backup"):
    return Pause(scope, name, NOW - since, NOW + left)


def verdict(pauses=(), spec=SPEC, **facts):
    worst = findings(Facts(spec, **facts), pauses, NOW)[0]
    return worst.state, worst.severity


def due(seconds_ago, error=""):
    return [Schedule(name="nightly", due_at=NOW - seconds_ago, error=error)]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, ("new", 0)),
        ({"last_success_at": NOW - 5}, ("ok", 0)),
        ({"waits": [wait(600)]}, ("waiting", 0)),
        ({"holds": [hold(5)], "waits": [wait(5)]}, ("running", 0)),
        ({"holds": [hold(HOUR + 1)]}, ("overrunning", 1)),
        ({"holds": [hold(100, expires_in=-1)]}, ("failing", 2)),
        ({"job_states": [job_state(failed_at=NOW - 9)], "holds": [hold(HOUR + 1)]}, ("failing", 2)),
        ({"schedules": due(600)}, ("new", 0)),
        ({"schedules": due(601), "job_states": [job_state(failed_at=NOW)]}, ("overdue", 2)),
        ({"waits": [wait(601)], "schedules": due(601)}, ("starved", 2)),
        ({"job_states": [job_state(refused_since=NOW - 601)]}, ("starved", 2)),
        ({"waits": [wait(601)], "schedules": due(0, "no ephem")}, ("unknown", 3)),
    ],
)
def test_each_state_and_which_wins(facts, expected):
    assert verdict(**facts) == expected


def test_one_tenants_success_hides_nothing_about_another():
    fresh = {"last_success_at": NOW - 1, "spec": STALE_AFTER_A_DAY}
    assert verdict(**fresh) == ("ok", 0)
    assert verdict(**fresh, waits=[wait(1, "t1"), wait(601, "t2")]) == ("starved", 2)
    assert verdict(**fresh, job_states=[job_state("t2", failed_at=NOW - 9)]) == ("failing", 2)
    assert verdict(**fresh, job_states=[job_state("t2", succeeded_at=NOW - 2 * DAY)]) == (
        "overdue",
        2,
    )


def test_stale_after_runs_from_when_a_task_that_never_succeeded_was_first_seen():
    spec = STALE_AFTER_A_DAY
    assert verdict(spec=spec, first_seen_at=NOW - DAY) == ("new", 0)
    assert verdict(spec=spec, first_seen_at=NOW - DAY - 1) == ("overdue", 2)


@pytest.mark.parametrize(
    ("waited", "pauses", "expected"),
    [
        (500, [pause(400, 60)], ("paused", 0)),
        (5000, [pause(4900, 60)], ("paused", 1)),
        (5000, [pause(4900, 60, Scope.LEASE, "heavy")], ("paused", 1)),
        (5000, [pause(4900, 60, Scope.LEASE, "other")], ("starved", 2)),
        (5000, [pause(4000, 60)], ("starved", 2)),
        (5000, [pause(4900, -100)], ("waiting", 0)),
        (5000, [pause(4900, -2000), pause(4900, -2000, Scope.ALL, "")], ("starved", 2)),
    ],
)
def test_time_paused_does_not_count(waited, pauses, expected):
    assert verdict(pauses, waits=[wait(waited)]) == expected


@pytest.mark.parametrize(
    ("since", "pauses", "expected"),
    [
        (9 * HOUR, [], "waiting"),  # since 03:00
        (10 * HOUR - 600, [], "waiting"),  # since 02:10: it missed only a part
        (10 * HOUR - 0.2, [], "starved"),  # sent by beat as the window opened
        (20 * HOUR, [], "starved"),
        (20 * HOUR, [pause(11 * HOUR, -9 * HOUR)], "waiting"),
    ],
)
def test_time_outside_the_window_counts_only_once_a_whole_window_is_missed(since, pauses, expected):
    waits = [wait(since, window=FROM_TWO_TO_HALF_PAST, max_wait=HOUR)]
    assert verdict(pauses, waits=waits)[0] == expected
