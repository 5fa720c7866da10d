"""What status has to know about a task's options, in a form that can be stored."""

from typing import NamedTuple


class Spec(NamedTuple):
    name: str
    max_wait: float
    leases: tuple[str, ...] = ()  # as declared: names, templates, or nothing for a callable
    fixed: bool = False  # every call takes the same leases
    stale_after: float | None = None
    start_window: str = ""
    app: str | None = None  # None for a hold() name, which is no Celery task
