"""A guarded task or a `hold()` name, as any process can know it without importing its code."""

from dataclasses import replace
from typing import NamedTuple

from .options import Options
from .window import in_zone


class Spec(NamedTuple):
    name: str
    options: Options
    leases: tuple[str, ...] = ()  # as declared: names, templates, or nothing for a callable
    fixed: bool = False  # every call takes the same leases
    app: str | None = None  # None for a hold() name, which is no Celery task

    @classmethod
    def of(
        cls,
        name: str,
        options: Options,
        zone: str = "UTC",
        *,
        fixed: tuple[str, ...] | None = None,
        app: str | None = None,
    ) -> "Spec":
        """`zone` is the window's. `fixed` are the lease names, if no call's can differ."""
        declared = options.lease if isinstance(options.lease, tuple) else ()
        storable = replace(options, lease=None, key=None, window=in_zone(options.window, zone))
        return cls(name, storable, fixed or declared, fixed is not None, app)
