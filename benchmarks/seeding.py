"""Gives a site a week of history, far faster than running it would."""

import json
import secrets
import time
import uuid

from django.db import connection

SHARED_LEASE = "heavy"
#: Just under a week, so that all of it stays within "the last week" while it is measured.
_SPAN = 6.9 * 86400
#: So many runs go through the ORM. The rest are copies of them, moved on in time by the database.
_PATTERN = 10_000
_COPY_MARK = "##"


def seed_history(site, runs, sharing, others):
    """Every tenth run is by a task in `sharing`, on their lease. `others` have a lease each."""
    copies = max(runs // _PATTERN, 1)
    site.call(write_pattern, runs // copies, copies, sharing, others)
    for number in range(1, copies):
        site.call(copy_pattern, number, _SPAN / copies)
    site.call(analyze)


def write_pattern(count, copies, sharing, others):
    from maintenance.models import PastStreak, Run

    began, step = time.time() - _SPAN, _SPAN / (count * copies)
    runs = []
    for number in range(count):
        shared = number % 10 == 0
        task = sharing[number // 10 % len(sharing)] if shared else others[number % len(others)]
        failed, started_at = number % 97 == 0, began + number * step
        runs.append(
            Run(
                task=task,
                lease=SHARED_LEASE if shared else task,
                first=True,
                call_id=f"{secrets.token_hex(15)}{_COPY_MARK}:0",
                task_id=str(uuid.uuid4()),
                twin=secrets.token_hex(16),
                fence=number,
                waiting_since=started_at - 30 * step if shared else None,
                started_at=started_at,
                ended_at=started_at + (8 if shared else 0.5) * step,
                result="failed" if failed else "succeeded",
                error="ValueError" if failed else "",
                host="worker@benchmark",
                pid=1,
            )
        )
    Run.objects.bulk_create(runs, batch_size=1000)
    # One streak for every ten runs on the shared lease.
    streaks = range(count * copies // 100)
    PastStreak.objects.bulk_create(
        (_streak(number, began + number * 100 * step, 30 * step, sharing) for number in streaks),
        batch_size=1000,
    )


def _streak(number, opened_at, seconds, tasks):
    from maintenance.models import PastStreak

    task, *blockers = (tasks[(number + offset) % len(tasks)] for offset in range(3))
    return PastStreak(
        task=task,
        lease_set=json.dumps([SHARED_LEASE]),
        opened_at=opened_at,
        ended_at=opened_at + seconds,
        how="succeeded",
        count=3,
        max_wait=3600,
        longest_wait=seconds,
        costs=json.dumps(dict.fromkeys(blockers, seconds / 2)),
    )


def copy_pattern(number, period):
    from maintenance.models import Run

    columns = [field.column for field in Run._meta.fields if not field.primary_key]
    shift = number * period
    changed = {name: f"{name} + {shift}" for name in ("waiting_since", "started_at", "ended_at")}
    changed["call_id"] = f"REPLACE(call_id, '{_COPY_MARK}', '{number:02x}')"
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("PRAGMA cache_size = -500000")  # for this connection only
        cursor.execute(
            f"INSERT INTO maintenance_run ({', '.join(columns)}) "
            f"SELECT {', '.join(changed.get(name, name) for name in columns)} "
            f"FROM maintenance_run WHERE id <= {_PATTERN}"
        )


def analyze():
    """Do what a server's own upkeep would have done by now. SQLite has none."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("VACUUM ANALYZE")
        elif connection.vendor == "mysql":
            for table in connection.introspection.table_names():
                cursor.execute(f"ANALYZE TABLE {table}")
