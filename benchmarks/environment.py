"""The benchmarks' own virtual environment, which keeps the peers out of the project's."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
VENV = REPOSITORY / ".venv-bench"


def enter(*, with_mysql):
    """Install what is missing, and start this program again inside the environment."""
    if Path(sys.prefix).resolve() == VENV.resolve():
        return
    for lock in ["middle", "benchmarks", *(["mysql"] if with_mysql else [])]:
        variables = [f"PYTHON={sys.executable}", f"VENV={VENV}", f"LOCK=requirements/{lock}.txt"]
        subprocess.run(["make", "--silent", "env", *variables], cwd=REPOSITORY, check=True)
    python = VENV / "bin" / "python"
    os.execv(python, [python, "-m", "benchmarks", *sys.argv[1:]])
