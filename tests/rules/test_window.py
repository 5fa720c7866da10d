from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maintenance.rules.window import window_from, window_text

BERLIN = "Europe/Berlin"


def window(zone=BERLIN, minutes=range(60), hours=range(24), weekdays=range(7), days=range(1, 32)):
    return window_from(window_text(zone, minutes, hours, weekdays, days, range(1, 13)))


def at(text):
    return datetime.fromisoformat(text).timestamp()


def test_a_window_that_is_always_open_is_no_window():
    assert window() is None


@pytest.mark.parametrize(
    ("hours", "moment", "is_open", "changes"),
    [
        ([23, 0, 1], "2027-01-10T23:30+01:00", True, "2027-01-11T02:00+01:00"),
        ([23, 0, 1], "2027-01-11T02:00+01:00", False, "2027-01-11T23:00+01:00"),
        # In spring 02:00 to 02:59 does not exist, and in autumn it happens twice.
        ([2], "2027-03-27T12:00+01:00", False, "2027-03-29T02:00+02:00"),
        ([1, 2, 3], "2027-03-28T01:30+01:00", True, "2027-03-28T04:00+02:00"),
        ([2], "2027-10-31T02:10+02:00", True, "2027-10-31T03:00+01:00"),
    ],
)
def test_it_follows_the_wall_clock(hours, moment, is_open, changes):
    nightly = window(hours=hours)
    assert nightly.is_open(at(moment)) is is_open
    assert nightly.next_change(at(moment)) == at(changes)


@settings(derandomize=True, deadline=None, database=None)
@given(
    zone=st.sampled_from([BERLIN, "Australia/Lord_Howe", "America/Santiago", "Asia/Kathmandu"]),
    minutes=st.one_of(st.just(range(60)), st.sets(st.integers(0, 59), min_size=1)),
    hours=st.sets(st.integers(0, 23), min_size=1, max_size=23),
    weekdays=st.sets(st.integers(0, 6), min_size=1),
    day=st.sampled_from(["2027-03-26", "2027-04-02", "2027-09-03", "2027-10-01", "2027-10-29"]),
    offset=st.integers(0, 3 * 86400),
)
def test_skipping_ahead_agrees_with_looking_at_every_minute(
    zone, minutes, hours, weekdays, day, offset
):
    def is_open(moment):
        local = datetime.fromtimestamp(moment, ZoneInfo(zone))
        return (
            local.minute in minutes and local.hour in hours and local.isoweekday() % 7 in weekdays
        )

    start = at(f"{day}T00:00Z") + offset
    minute = start // 60 * 60
    while is_open(minute) == is_open(start):
        minute += 60
    assert window(zone, minutes, hours, weekdays).next_change(start) == minute
