"""Fair database leases for Celery maintenance tasks. Safe to import before Django's apps load."""

from .celery.task import LeasedTask
from .exceptions import Defer, Deferred, LeaseLost
from .rules.leases import shared
from .runtime.hold import current_hold
from .runtime.inline import hold

__all__ = ["Defer", "Deferred", "LeaseLost", "LeasedTask", "current_hold", "hold", "shared"]
