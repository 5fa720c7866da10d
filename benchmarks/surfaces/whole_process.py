"""A command as cron or a shell runs it: a new process, from its start to its end."""

import json
import subprocess
import sys
from pathlib import Path

COMMANDS = {
    "Start-up alone (`--help`)": ("--help",),
    "`status`": ("status",),
    "`report --since 7d`": ("report", "--since", "7d"),
}
_LAUNCHER = Path(__file__).with_name("launcher.py")


def time_command(site, name):
    command = [sys.executable, "-m", "django", "maintenance", *COMMANDS[name]]
    launch = [sys.executable, "-I", _LAUNCHER, *command]
    return json.loads(subprocess.check_output(launch, cwd=site.directory, env=site.environ()))
