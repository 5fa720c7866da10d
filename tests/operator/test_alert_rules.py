import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maintenance.rules.alerting import RELAPSE_SECONDS, Alarm, advance, retry_delay
from maintenance.rules.states import State

STATES = {None: None, 0: State.OK, 1: State.OVERRUNNING, 2: State.STARVED, 3: State.UNKNOWN}


def changes(severities, step=60):
    alarm, seen = Alarm(), []
    for index, severity in enumerate(severities):
        alarm, change, _ = advance(alarm, STATES[severity], index * step)
        seen += [change] if change else []
    return seen


@pytest.mark.parametrize(
    ("severities", "expected"),
    [
        ([0, 0, None], []),
        ([0, 2, 2, 2, 0, 0], ["raised", "recovered"]),
        ([1, 2, 1, 2, 1, 0], ["raised", "worsened", "recovered"]),
        ([2, 1, 2], ["raised"]),
        ([2, 3, 2, 3], ["raised", "worsened"]),
        ([3, 2, 3, 2], ["raised", "worsened"]),
        ([2, None, None], ["raised", "forgotten"]),
        ([2, 0, 2, None], ["raised", "recovered", "raised", "forgotten"]),
    ],
)
def test_what_is_announced(severities, expected):
    assert changes(severities) == expected


def test_a_relapse_long_after_is_a_new_incident_that_recovers_at_once():
    assert changes([2, 0, 2, 0], step=RELAPSE_SECONDS) == ["raised", "recovered"] * 2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 119)), min_size=20, max_size=60))
def test_no_rhythm_of_flapping_floods_and_the_last_word_is_the_recovery(spells):
    minutes = [severity for bad, good in spells for severity in [2] * bad + [0] * good]
    seen = changes([*minutes, *[0] * 241])
    assert seen == ["raised", "recovered"] * (len(seen) // 2)
    assert 2 <= len(seen) <= 12


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([None, 0, 1, 2, 3])), st.integers(1, 5000))
def test_a_critical_task_has_always_been_announced_as_such(severities, step):
    alarm = Alarm()
    for index, severity in enumerate([*severities, 2]):
        before = alarm
        alarm, change, _ = advance(alarm, STATES[severity], index * step)
        assert bool(change) == (alarm.told != before.told)
    assert State.STARVED in alarm.told


def test_retries_back_off_to_ten_minutes():
    assert [retry_delay(n) for n in (1, 2, 3, 8, 10**6)] == [5, 10, 20, 600, 600]
