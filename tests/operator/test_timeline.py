import re

import pytest
from django.utils import translation

from maintenance.models import PastStreak, Run
from maintenance.status.current import read_status
from maintenance.status.timeline import BUCKETS, NAMED_TASKS, OTHERS, read_timeline

from .admin_pages import past_streak, run, url


def rows(status, length=3600):
    return {row.task: row for row in read_timeline(status, "heavy", length).rows}


def test_runs_keep_their_exact_edges_and_count_only_within_the_period(stage):
    status = read_status()
    now = status.now
    Run.objects.bulk_create(
        [
            run("sync", now - 9000, now - 8000),
            run("sync", now - 4000, now - 3000),
            run("sync", now - 1000, now - 900, waiting_since=now - 1200, result="lost"),
            run("sync", now - 500, now - 400, lease="Heavy"),
        ]
    )
    (sync,) = rows(status).values()
    edges = [round(now - edge) for bar in (*sync.holds, *sync.waits) for edge in bar[:2]]
    assert edges == [3600, 3000, 1000, 900, 1200, 1000]
    assert (sync.runs, sync.failures, round(sync.held)) == (2, 1, 700)


def test_present_wait_comes_first_and_stays_when_its_run_starts(stage):
    held = stage.start(stage.task("a-sync"))
    stage.call(stage.task("backup", max_wait=600))
    stage.pass_time(1800)
    backup, sync = rows(read_status()).values()
    assert [(w.too_long, w.ongoing) for w in backup.waits] == [(True, True)]
    assert [hold.ongoing for hold in sync.holds] == [True]

    held.end()
    stage.work()
    (wait,) = rows(read_status())["backup"].waits
    assert (wait.longest, wait.ongoing) == (pytest.approx(1800, abs=30), False)


def test_streak_that_ended_without_a_run_is_shown_on_its_own_lease(stage):
    status = read_status()
    for task, lease in (("backup", "heavy"), ("other", "Heavy"), ("quoted", 'x"heavy')):
        PastStreak.objects.create(**past_streak(task, status.now - 3000, status.now - 60, lease))
    (row,) = rows(status).values()
    assert (row.task, [streak.too_long for streak in row.streaks]) == ("backup", [True])


def test_many_runs_make_few_bars_and_hide_no_long_wait(stage, django_assert_num_queries):
    status = read_status()
    start = status.now - 86000
    Run.objects.bulk_create(
        run(f"task{n % 30}", start + n * 17, start + n * 17 + 10) for n in range(5000)
    )
    run("rare", status.now - 20, status.now - 19, waiting_since=start).save()
    with django_assert_num_queries(5):
        found = rows(status, 86400)
    assert (len(found), next(iter(found)), list(found)[-1]) == (NAMED_TASKS + 1, "rare", OTHERS)
    assert sum(hold.runs for row in found.values() for hold in row.holds) == 5001
    assert max(len(row.holds) for row in found.values()) <= BUCKETS


def test_bars_are_placed_alike_in_a_language_with_decimal_commas(stage, admin_client):
    now = read_status().now
    run("sync", now - 43200, now - 21600).save()
    with translation.override("de"):
        page = admin_client.get(url("lease_detail", name="heavy", period="day"))
    ((x, width),) = re.findall(r'<rect class="held[^"]*" x="(.*?)%" width="(.*?)%"', page.text)
    assert (float(x), float(width)) == pytest.approx((50, 25), abs=0.1)


def test_a_run_during_which_the_clock_was_set_back_is_drawn(stage, admin_client):
    now = read_status().now
    run("sync", now - 100, now - 101).save()
    assert admin_client.get(url("lease_detail", name="heavy")).status_code == 200
