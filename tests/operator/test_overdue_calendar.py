"""What status expects of a crontab, against what beat's own code does, minute by minute."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

pytest.importorskip("django_celery_beat")

from django_celery_beat.tzcrontab import TzAwareCrontab

from maintenance.beat import periodic_tasks
from maintenance.rules.schedules import Schedule, next_due

from .watched import moment

DAY = 86400


def ticks_of_beat(minute, hour, zone, start, end):
    zone = ZoneInfo(zone)
    schedule = TzAwareCrontab(minute, hour, tz=zone)
    last = datetime.fromtimestamp(start, zone)
    for instant in range(int(start) + 60, int(end), 60):
        present = datetime.fromtimestamp(instant + 0.01, zone)
        schedule.nowfun = lambda present=present: present
        if schedule.is_due(last).is_due:
            last = present
            yield instant


def lateness(minute, hour, zone, start, skew=0):
    """For each of beat's ticks, how long after the expected time it arrives."""
    start = moment(start)
    timing = Schedule(calendar=periodic_tasks._cron(zone, minute, hour, "*", "*", "*"))
    arrived, late = None, []
    for tick in ticks_of_beat(minute, hour, zone, start, start + 3 * DAY):
        arrival = tick + skew + 0.5
        late.append(round(arrival - 0.5 - next_due(timing, start, arrived, arrival)))
        arrived = arrival
    assert len(late) >= 2
    return late


@pytest.mark.parametrize(
    ("minute", "hour"),
    [("0", "0"), ("30", "1"), ("30", "2"), ("0", "3"), ("0", "12"), ("15", "*"), ("*/20", "1-3")],
)
@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", "2031-03-28T20:07Z"),
        ("Europe/Berlin", "2031-10-24T20:07Z"),
        ("America/New_York", "2031-03-07T20:07Z"),
        ("America/New_York", "2031-10-31T20:07Z"),
        ("Australia/Lord_Howe", "2031-04-04T03:07Z"),
        ("Australia/Lord_Howe", "2031-10-03T03:07Z"),
    ],
)
def test_beat_is_never_late_across_a_daylight_saving_change(minute, hour, zone, start):
    late = lateness(minute, hour, zone, start)
    assert max(late) == 0
    # Around the change itself beat may send a tick that is not expected. Otherwise they agree.
    assert sum(seconds != 0 for seconds in late) <= 3


@pytest.mark.parametrize(("minute", "hour"), [("0", "3"), ("0", "*"), ("0,5", "3"), ("*/5", "*")])
def test_a_beat_whose_clock_is_ten_minutes_fast_is_never_late(minute, hour):
    assert max(lateness(minute, hour, "UTC", "2031-01-10T12:17Z", skew=-600)[2:]) <= 0


@pytest.mark.parametrize(("minute", "hour"), [("0", "3"), ("0", "*"), ("*/15", "*")])
def test_a_beat_whose_clock_is_ten_minutes_slow_is_late_by_no_more(minute, hour):
    assert max(lateness(minute, hour, "UTC", "2031-01-10T12:17Z", skew=600)) == 600


def test_a_punctual_tick_is_not_taken_for_the_next_one():
    assert set(lateness("0,5", "3", "UTC", "2031-01-10T12:17Z")) == {0}
