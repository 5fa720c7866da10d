"""Records when tasks and schedules were first seen, which is what their lateness counts from.

Status only reads. So this is done by sweepers, by `migrate`, and after a task is forgotten.
"""

from contextlib import suppress
from typing import Any

from django.db import Error

from maintenance.beat.tracking import reconcile, reconcile_entries
from maintenance.conf import database_alias
from maintenance.exceptions import StoreUnavailableError
from maintenance.status.current import local_specs
from maintenance.store import registry
from maintenance.store import schedules as stored


def start() -> None:
    if timed := [spec for spec in local_specs()[0] if spec.options.stale_after]:
        registered = stored.registered_tasks()
        if new := [spec for spec in timed if spec.name not in registered]:
            registry.register(new)
    reconcile()
    reconcile_entries()


def start_after_migrate(using: str, plan: Any = None, **_: Any) -> None:
    # `flush` sends the signal too, with no plan. Our tables or beat's may not exist yet.
    if plan is not None and using == database_alias():
        with suppress(StoreUnavailableError, Error):
            start()
