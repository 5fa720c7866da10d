"""The data that the demo starts from."""

import itertools
import json
import secrets
import shutil
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.utils import timezone
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from project.shop.models import Product
from project.shop.tasks import INVOICES

MATERIALS = ["Bamboo", "Copper", "Enamel", "Glass", "Oak", "Slate", "Steel", "Walnut"]
WARES = ["bowl", "jug", "ladle", "platter", "tray"]

# Task: seconds between ticks, and until the first. sync and summary run for longer than their
# period, so one of them is always waiting and the lease is never free.
SCHEDULE = {"sync": (1, 0), "summary": (1, 0), "backup": (2, 4), "reindex": (60, 20)}


def reset() -> None:
    """Discard the last demo's files, and migrate. A database on a server keeps its rows."""
    shutil.rmtree(settings.DATA_DIR / "broker", ignore_errors=True)
    for path in settings.DATA_DIR.glob("db.sqlite3*"):
        path.unlink()
    call_command("migrate", verbosity=0)
    Product.objects.bulk_create(
        [Product(name=" ".join(words)) for words in itertools.product(MATERIALS, WARES)],
        ignore_conflicts=True,
    )


def create_login() -> tuple[str, str]:
    user, _ = User.objects.update_or_create(
        username="demo", defaults={"is_staff": True, "is_superuser": True}
    )
    password = secrets.token_urlsafe(12)
    user.set_password(password)
    user.save()
    return user.username, password


def schedule_jobs() -> None:
    for task, (period, delay) in SCHEDULE.items():
        schedule(task, task, period, delay)
    for delay, tenant in enumerate(INVOICES):
        schedule(f"invoice {tenant}", "invoice", 120, delay, tenant)


def schedule(name: str, task: str, period: int, delay: int, *args: str) -> None:
    interval, _ = IntervalSchedule.objects.get_or_create(
        every=period, period=IntervalSchedule.SECONDS
    )
    last_run_at = timezone.now() + timedelta(seconds=delay - period)
    fields = {
        "task": task,
        "args": json.dumps(args),
        "interval": interval,
        "last_run_at": last_run_at,
    }
    PeriodicTask.objects.update_or_create(name=name, defaults=fields)
