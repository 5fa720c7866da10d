"""What the figures were measured on."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
import psycopg
import redis

from benchmarks.environment import REPOSITORY
from benchmarks.sites import DATABASE_URLS, REDIS_URL

PACKAGES = ("Django", "Celery", "psycopg", "celery-once", "DBOS", "django-pglock", "Procrastinate")


def describe():
    memory = psutil.virtual_memory().total / 2**30
    return {
        "hardware": f"{os.cpu_count()} cores ({_processor()}), {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}",
        "load_before": os.getloadavg()[0],
        "versions": {
            "commit": _commit(),
            "Python": platform.python_version(),
            **{name: version(name) for name in PACKAGES},
            "PostgreSQL": _postgresql(),
            "Redis": _redis(),
        },
    }


def _processor():
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return model[1] if model else platform.processor() or "unknown processor"


def _commit():
    command = ["git", "describe", "--always", "--dirty"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    return done.stdout.strip() or "unknown"


def _postgresql():
    with psycopg.connect(DATABASE_URLS["postgresql"]) as server:
        number, fsync, commits = (
            server.execute(f"SHOW {name}").fetchone()[0]
            for name in ("server_version", "fsync", "synchronous_commit")
        )
    if "off" in (fsync, commits):
        raise SystemExit("Commits must be durable: turn on fsync and synchronous_commit.")
    return number.split()[0]


def _redis():
    with redis.Redis.from_url(REDIS_URL) as server:
        return server.info("server")["redis_version"]
