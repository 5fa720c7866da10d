import csv
import json

import pytest

from maintenance.models import PastStreak, Run, Task
from maintenance.status import run_totals
from maintenance.status.current import read_status
from maintenance.status.report import compile_report
from tests.operator.command_tools import maintenance


def test_figures_at_the_edges_of_the_range(stage):
    stage.task("backup", max_wait=60)
    Task.objects.create(name="backup", spec="{}", first_seen_at=1)
    for lease, first, start, end, result in (
        ("heavy", True, 400, 500, "succeeded"),
        ("heavy", True, 950, 1050, "failed"),
        ("heavy", True, 1200, 1300, "succeeded"),
        ("io", False, 1200, 1300, "succeeded"),
        ("heavy", True, 1900, 2100, "succeeded"),
    ):
        Run.objects.create(
            task="backup", lease=lease, first=first, started_at=start, ended_at=end, result=result,
            fence=1, pid=1,
        )  # fmt: skip
    for opened, wait in ((100, 500), (990, 20), (1500, 10), (1990, 90), (2001, 500)):
        PastStreak.objects.create(
            task="backup", opened_at=opened, ended_at=opened + wait, longest_wait=wait, count=1,
            max_wait=60, costs=json.dumps({"sync": wait}),
        )  # fmt: skip

    report = compile_report(read_status(), 1000, 2000)
    row = next(row for row in report.tasks if row.task == "backup")
    assert (row.streaks, row.median_wait, row.p95_wait, row.over_max_wait) == (3, 20, 90, 1)
    assert (row.runs, row.failures, row.longest_gap) == (2, 1, 800)
    assert row.top_blockers == {"sync": 120}
    assert {row.lease: row.utilisation for row in report.leases} == {"heavy": 0.25, "io": 0.1}


def test_open_streaks_and_present_holds_count(stage):
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup", max_wait=60))
    stage.pass_time(7200)
    report = json.loads(maintenance("report", "--since", "1h", "--format", "json").out)
    worst = report["tasks"][0]
    assert (worst["task"], worst["open_streak"]) == ("backup", True)
    assert worst["worst_wait"] == pytest.approx(7200, abs=60)
    assert report["leases"][0]["utilisation"] == 1
    assert "100.0%" in maintenance("report", "--since", "1h").out


@pytest.mark.parametrize("runs_per_page", [7, 150, 200_000])
def test_figures_do_not_depend_on_how_history_is_paged(stage, monkeypatch, runs_per_page):
    monkeypatch.setattr(run_totals, "_RUNS_PER_PAGE", runs_per_page)
    monkeypatch.setattr(run_totals, "_TASKS_PER_QUERY", 2)
    since = 1_700_000_000
    # Each task has its longest gap elsewhere, so some fall between two pages.
    tasks = {f"task-{place}": place for place in range(5, 14)}
    Run.objects.bulk_create(
        Run(
            task=task, lease=f"lease-{number % 2}" if place % 2 else "", first=True, fence=1, pid=1,
            started_at=end - 0.5, ended_at=end, result="lost" if number == 99 else "succeeded",
        )
        for task, place in tasks.items()
        for number in range(100)
        for end in [since + 1 + number + (place + 0.25 if number >= place else 0)]
    )  # fmt: skip

    report = compile_report(read_status(), since, since + 200)
    assert {r.task: (r.runs, r.successes, r.failures, r.longest_gap) for r in report.tasks} == {
        task: (100, 99, 1, place + 1.25) for task, place in tasks.items()
    }
    assert [(row.lease, row.holds, row.held_for) for row in report.leases] == [
        ("lease-0", 250, 125),
        ("lease-1", 250, 125),
    ]


@pytest.mark.parametrize("runs_per_page", [1, 3, 200_000])
def test_failures_and_holds_are_added_up_over_pages(stage, monkeypatch, runs_per_page):
    monkeypatch.setattr(run_totals, "_RUNS_PER_PAGE", runs_per_page)
    stage.task("backup")
    # Pairs end together, one run takes no time at the range's end, and three end after it.
    spans = [(end - 10, end) for end in (1100, 1100, 1200, 1200, 1300, 1300, 1400)]
    spans += [(2000, 2000), (1990, 2100), (1990, 2200), (2000, 2300)]
    Run.objects.bulk_create(
        Run(
            task="backup", lease="heavy", first=True, fence=1, pid=1, job_name="nightly",
            started_at=start, ended_at=end, result="failed",
        )
        for start, end in spans
    )  # fmt: skip

    report = compile_report(read_status(), 1000, 2000)
    assert report.jobs == [("backup", "nightly", 8, 2000)]
    assert [(row.holds, row.held_for) for row in report.leases] == [(10, 90)]


def test_what_ends_while_the_report_is_made_counts_once(stage):
    holder = stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    stage.pass_time(30)
    status = read_status()
    stage.pass_time(1)
    holder.end()
    stage.work()

    report = compile_report(status, status.now - 20, status.now)
    assert [(row.holds, row.utilisation) for row in report.leases] == [(1, 1)]
    assert next(row.streaks for row in report.tasks if row.task == "backup") == 1


def test_csv_cells_cannot_become_formulas(stage):
    maintenance("pause", "--all", "--for", "1h", "--actor", "@me", "--reason", "=1+1;-2\n=3")
    stage.pass_time(1)
    out = maintenance("report", "--format", "csv", "--section", "actions").out
    (row,) = csv.DictReader(out.splitlines())
    assert (row["actor"], row["reason"]) == ("'@me", "'=1+1;'-2\\n=3")
