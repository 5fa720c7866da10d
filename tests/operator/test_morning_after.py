"""Reading what happened: durations, ranges of history, and times."""

from argparse import ArgumentTypeError
from datetime import UTC, datetime

import pytest
from django.utils import timezone

from maintenance import times
from maintenance.admin.chart import PERIODS, draw
from maintenance.models import PastStreak
from maintenance.status.current import read_status
from maintenance.status.timeline import Timeline
from maintenance.wording import duration

from .admin_pages import past_streak, rows, run, url


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(39240, "10 h 54 min"), (179, "2 min 59 s"), (601, "10 min"), (11.5 * 86400, "11 d 12 h")],
)
def test_a_duration_drops_only_what_is_negligible(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize("read", [times.positive_duration, times.date_or_age])
def test_a_capital_m_is_not_taken_for_minutes(read):
    with pytest.raises(ArgumentTypeError, match="months or minutes"):
        read("3M")
    assert read("1H30M") == read("90m") == read("90MIN")


def test_time_lost_covers_the_chosen_range_and_streaks_sort_by_wait(stage, admin_client):
    def page(**query):
        return admin_client.get(url("task_detail", name="backup", **query))

    now = read_status().now
    for hours in range(1, 31):
        ended_at, waited = now - hours * 3600 + 60, 3660 if hours == 30 else 60
        PastStreak.objects.create(**past_streak("backup", ended_at - waited, ended_at))
    assert rows(page(), "blockers") == ["sync - 90 min"]
    assert rows(page(since="25h", until="150m"), "blockers") == ["sync - 23 min"]
    assert "61 min" in rows(page(order="wait"), "streaks")[0]
    assert "months or minutes" in page(since="3M").text
    assert "The range is empty" in page(since="1h", until="2h").text


@pytest.mark.parametrize(("hours", "period"), [(0.01, "Hour"), (9, "Day"), (200, "Month")])
def test_a_timeline_opens_on_its_latest_run(stage, admin_client, hours, period):
    began = read_status().now - hours * 3600
    run("sync", began, began + 10).save()
    assert (
        f'aria-current="page">{period}<' in admin_client.get(url("lease_detail", name="heavy")).text
    )


@pytest.mark.parametrize(
    ("day", "labels"),
    [
        ((3, 29), "01:40 01:50 03:00_CEST 03:10 03:20"),
        ((10, 25), "02:40 02:50 02:00_CET 02:10 02:20"),
    ],
)
def test_the_axis_follows_a_clock_change(day, labels):
    change = datetime(2026, *day, 1, tzinfo=UTC).timestamp()
    with timezone.override("Europe/Berlin"):
        chart = draw(Timeline(change - 1800, change + 1800, [], 0, [], 1), PERIODS["hour"], 1)
    assert " ".join(tick.text.replace(" ", "_") for tick in chart.ticks) == labels


def test_a_run_that_ended_after_the_clock_was_read_is_not_in_the_future(stage, admin_client):
    now = read_status().now
    run("sync", now + 600, now + 601).save()
    assert rows(admin_client.get(url("task_detail", name="sync")), "runs")[0].startswith("0 s ago")


def test_a_one_off_schedule_is_shown_in_the_projects_time_zone(stage, admin_client, settings):
    beat = pytest.importorskip("django_celery_beat.models")
    settings.TIME_ZONE = "Asia/Tokyo"
    clocked = beat.ClockedSchedule.objects.create(clocked_time=datetime(2099, 5, 1, tzinfo=UTC))
    task = stage.task("backup").name
    beat.PeriodicTask.objects.create(name="once", task=task, clocked=clocked, one_off=True)
    assert "once at 2099-05-01 09:00:00 JST" in admin_client.get(url("task_changelist")).text
