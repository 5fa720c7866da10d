"""Everything that an operator can look at or do. It runs inside a site.

Each surface is a context manager. It prepares what it needs, yields the step to be timed, and
puts the site back as it was.
"""

import contextlib
import functools
import io
import time
from urllib.parse import urlencode

from django.core.management import call_command
from django.test import Client
from django.urls import reverse

from benchmarks import by_hand, statements
from benchmarks.seeding import SHARED_LEASE
from benchmarks.sites import require

WAITING_TASK = "task-0000"  # on the shared lease, with a streak
_PAUSE = ("pause", "--task", WAITING_TASK, "--for", "1h", "--reason", "benchmark")
_RESUME = ("resume", "--task", WAITING_TASK)
_SPARE = "spare"


def time_surface(name):
    tally = statements.Tally()
    with SURFACES[name]() as step, statements.watching(tally):
        started = time.perf_counter()
        step()
        return {"seconds": time.perf_counter() - started, "statements": tally.count}


def _maintenance(*arguments, exit_codes=(0,)):
    try:
        call_command("maintenance", *arguments, stdout=io.StringIO(), stderr=io.StringIO())
    except SystemExit as ended:
        require((ended.code or 0) in exit_codes, f"{arguments} exited with {ended.code}.")


@functools.cache
def _browser():
    from django.contrib.auth.models import User

    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    return client


def _get(url):
    response = _browser().get(url)
    require(response.status_code == 200, f"{url} answered {response.status_code}.")
    return response


def _get_page(page, **query):
    _get(f"{reverse(f'admin:maintenance_{page}')}?{urlencode(query)}")


def _read_status():
    from maintenance.status.current import read_status

    status = read_status()
    require(status.tasks and not status.error, f"The status is unknown: {status.error}")


def _scrape():
    readable = b"maintenance_status_readable 1" in _get("/metrics").content
    require(readable, "The metrics could not read the status.")


def _step(function, *args, **kwargs):
    return lambda: contextlib.nullcontext(functools.partial(function, *args, **kwargs))


def _page(page, **query):
    return _step(_get_page, page, **query)


@contextlib.contextmanager
def _paused(surface):
    _maintenance(*_PAUSE)
    with surface() as step:
        yield step


@contextlib.contextmanager
def _then_resumed(surface):
    with surface() as step:
        yield step
    _maintenance(*_RESUME)


@contextlib.contextmanager
def _spare_hold():
    from maintenance import LeaseLost

    try:
        yield by_hand.take(_SPARE)
    finally:
        with contextlib.suppress(LeaseLost):
            by_hand.give_back(_SPARE)


@contextlib.contextmanager
def _release():
    with _spare_hold() as fence:
        yield functools.partial(_maintenance, "release", _SPARE, "--fence", str(fence))


@contextlib.contextmanager
def _release_page():
    with _spare_hold() as fence:
        yield functools.partial(_get_page, "lease_release", name=_SPARE, fence=fence)


@contextlib.contextmanager
def _forget():
    from maintenance import hold

    with hold(_SPARE, name="retired"):
        pass
    yield functools.partial(_maintenance, "forget", "retired")


SURFACES = {
    "Status function": _step(_read_status),
    "Metrics scrape": _step(_scrape),
    "Admin: tasks": _page("task_changelist"),
    "Admin: tasks, searched": _page("task_changelist", q=SHARED_LEASE),
    "Admin: one task": _page("task_detail", name=WAITING_TASK),
    "Admin: one task, runs searched": _page("task_detail", name=WAITING_TASK, q="KeyError"),
    "Admin: jobs": _page("jobstate_changelist"),
    "Admin: jobs, searched": _page("jobstate_changelist", q="tenant-10 ValueError"),
    "Admin: front page": _step(_get, "/admin/"),
    "Admin: unguarded schedules": _page("unguardedtask_changelist"),
    "Admin: streaks": _page("deferral_changelist"),
    "Admin: leases": _page("lease_changelist"),
    **{
        f"Admin: one lease, {period}": _page("lease_detail", name=SHARED_LEASE, period=period)
        for period in ("hour", "day", "week")
    },
    "Admin: operator actions": _page("action_changelist"),
    **{
        f"Admin: confirm {verb}": _page(f"task_{verb}", name=WAITING_TASK)
        for verb in ("run", "pause", "forget")
    },
    "Admin: confirm resume": lambda: _then_resumed(
        lambda: _paused(_page("task_resume", name=WAITING_TASK))
    ),
    "Admin: confirm release": _release_page,
    "`status`": _step(_maintenance, "status"),
    "`status --format json`": _step(_maintenance, "status", "--format", "json"),
    "`why`": _step(_maintenance, "why", WAITING_TASK),
    "`check`": _step(_maintenance, "check", exit_codes=(0, 1, 2)),
    "`report --since 7d`": _step(_maintenance, "report", "--since", "7d"),
    "`forecast`": _step(_maintenance, "forecast"),
    "`sweep`": _step(_maintenance, "sweep"),
    "`pause`": lambda: _then_resumed(_step(_maintenance, *_PAUSE)),
    "`resume`": lambda: _paused(_step(_maintenance, *_RESUME)),
    "`release`": _release,
    "`forget`": _forget,
    "`run -- true`": _step(_maintenance, "run", "--lease", _SPARE, "--", "true"),
}
