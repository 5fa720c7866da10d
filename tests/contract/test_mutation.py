"""The rotation test must be able to catch the defect that this project exists to prevent."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ROTATION = "tests/contract/test_streaks.py::test_the_streak_survives_a_change_of_blocker"
RIGHT_KEY = "    key = call.task\n"
DEDUP_KEY = '    key = f"{call.task} {block.blocked_by} {block.reason}"\n'


def test_keying_the_streak_on_the_dedup_key_fails_because_the_streak_restarts(tmp_path):
    for folder in ("maintenance", "project", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    rules = tmp_path / "maintenance/rules/streaks.py"
    assert rules.read_text().count(RIGHT_KEY) == 1
    rules.write_text(rules.read_text().replace(RIGHT_KEY, DEDUP_KEY))

    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", ROTATION]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    # That assertion comes after the controls, so the blocker rotated and the keys diverged.
    assert "AssertionError: streak restarted" in run.stdout, run.stdout
    assert "1 failed" in run.stdout
    assert run.returncode == 1
