"""What the demo prints while it runs."""

import sys
import time
from typing import NoReturn

from django.conf import settings
from django.utils import timezone

from maintenance.models import Deferral
from project.demo.services import Services

# How the shop's tasks begin their log messages.
REPORT_MARK = "shop: "


def say(text: str) -> None:
    print(text, flush=True)  # noqa: T201


def welcome(address: str, username: str, password: str, beat_pid: int) -> None:
    say(
        f"\n  Admin:    {address}\n  Username: {username}\n  Password: {password}\n"
        f"  Status:   {sys.executable} manage.py maintenance status\n"
        f"  Logs:     {settings.DATA_DIR}\n\n"
        "sync and summary take turns with the lease 'heavy', so backup never finds it free.\n"
        "Watch its streak grow across both, then end.\n"
        "invoice runs for three tenants, which take turns and report progress. One of them fails.\n"
        f"To see tasks become overdue, stop beat: kill {beat_pid}\n"
        "Ctrl-C stops everything.\n"
    )


def follow(services: Services) -> NoReturn:
    """Print what the jobs report, and each change in the backup's streak."""
    previous, beating = None, True
    with services.log_path("worker").open() as log:
        while True:
            services.check(optional=["beat"])
            if beating and services.has_exited("beat"):
                beating = False
                say(
                    f"Beat has stopped (see {services.log_path('beat')}), so tasks will become "
                    f"overdue. To start it again:\n"
                    f"  {sys.executable} -m celery --app=project.celery beat"
                )
            streak = Deferral.objects.filter(task_name="backup").first()
            events = [line.partition(REPORT_MARK)[2].strip() for line in log.readlines()]
            for event in filter(None, [*events, *streak_changes(previous, streak)]):
                say(f"{timezone.now():%H:%M:%S}  {event}")
            previous = streak
            time.sleep(0.2)


def streak_changes(before: Deferral | None, after: Deferral | None) -> list[str]:
    changes = []
    if before and (not after or after.deferred_since != before.deferred_since):
        waited = (timezone.now() - before.deferred_since).total_seconds()
        changes.append(f"  backup's streak ended after {waited:.0f} s")
    if after and (not before or after.deferred_at != before.deferred_at):
        changes.append(
            f"  backup deferred since {after.deferred_since:%H:%M:%S} "
            f"(count {after.count}), blocked by {after.blocked_by}"
        )
    return changes
