"""Fair database leases for Celery maintenance tasks. Safe to import before Django's apps load."""

from .exceptions import Defer, Deferred, LeaseLost
from .holding.hold import current_hold
from .holding.inline import hold
from .worker.task import LeasedTask

__all__ = ["Defer", "Deferred", "LeaseLost", "LeasedTask", "current_hold", "hold"]
