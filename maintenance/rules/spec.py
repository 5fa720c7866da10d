"""A guarded task or a `hold()` name, as any process can know it without importing its code."""

from dataclasses import replace
from typing import NamedTuple

from .leases import Leases, leases_of
from .options import Options
from .window import in_zone


class Spec(NamedTuple):
    name: str
    options: Options
    leases: tuple[str, ...] = ()  # as declared: names, templates, or nothing for a callable
    fixed: bool = False  # every call takes the same leases
    app: str | None = None  # None for a hold() name, which is no Celery task
    shared: tuple[str, ...] = ()  # those of `leases` that are held shared

    @property
    def watched(self) -> bool:
        """Its runs are put on record, and never held back."""
        return self.fixed and not self.leases

    @classmethod
    def of(
        cls,
        name: str,
        options: Options,
        zone: str = "UTC",
        *,
        fixed: Leases | None = None,
        app: str | None = None,
    ) -> "Spec":
        """`zone` is the window's. `fixed` are the lease names, if no call's can differ."""
        declared = (
            leases_of(options.lease) if options.lease and not callable(options.lease) else Leases()
        )
        names, shared = fixed or declared
        storable = replace(options, lease=None, key=None, window=in_zone(options.window, zone))
        return cls(name, storable, names, fixed is not None, app, shared)
