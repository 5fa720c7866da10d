import csv
import json

import pytest

from maintenance.models import PastStreak, Run, Task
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


def test_csv_cells_cannot_become_formulas(stage):
    maintenance("pause", "--all", "--for", "1h", "--actor", "@me", "--reason", "=1+1;-2\n=3")
    stage.pass_time(1)
    out = maintenance("report", "--format", "csv", "--section", "actions").out
    (row,) = csv.DictReader(out.splitlines())
    assert (row["actor"], row["reason"]) == ("'@me", "'=1+1;'-2\\n=3")
