"""A guarded task's options: their defaults, their checks, and the lease names they give."""

import inspect
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from math import inf
from operator import attrgetter
from string import Formatter
from typing import Any

from celery.schedules import crontab

from .rules.limits import checked_leases
from .rules.window import window_from, window_text
from .values import seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    lease: tuple[str, ...] | Callable[..., object] | None = None
    max_wait: float = 3600
    max_hold: float = 3600
    lease_ttl: float = 60
    time_slice: float = 300
    window: crontab | None = None
    min_interval: float | None = None
    merge: bool = False
    stale_after: float | None = None


OPTION_NAMES = tuple(field.name for field in fields(Options))
_OPTIONAL = {field.name for field in fields(Options) if field.default is None}
#: Under this, an ordinary scheduling delay would cost a healthy holder its lease.
_SHORTEST_TTL = 1


def cleaned(name: str, value: Any) -> Any:
    """The option as `Options` keeps it. Raises `TypeError` or `ValueError`, naming the cause."""
    if value is None and name in _OPTIONAL:
        return None
    if name == "lease":
        return value if callable(value) else checked_leases(value)
    if name == "merge":
        if not isinstance(value, bool):
            raise TypeError(f"merge must be True or False, not {value!r}.")
        return value
    if name == "window":
        if not isinstance(value, crontab):
            raise TypeError(f"window must be a celery.schedules.crontab, not {value!r}.")
        window, now = window_from(stored_window(value, "UTC")), time.time()
        if window and not window.is_open(now) and window.next_change(now) == inf:
            raise ValueError(f"window {value!r} never opens.")
        return value
    duration = seconds(value, name, zero=name == "time_slice")
    if name == "lease_ttl" and duration < _SHORTEST_TTL:
        raise ValueError(f"lease_ttl must be at least {_SHORTEST_TTL} second, not {value!r}.")
    return duration


def stored_window(window: crontab | None, zone: str) -> str:
    if window is None:
        return ""
    cron_fields = attrgetter("minute", "hour", "day_of_week", "day_of_month", "month_of_year")
    return window_text(zone, *cron_fields(window))


class LeaseNames:
    """Turns the `lease` option and a call's arguments into lease names."""

    def __init__(self, task_name: str, options: Options, body: Callable[..., object]) -> None:
        self._lease = options.lease
        self._signature = inspect.signature(body)
        #: The names, if they are the same for every call.
        self.fixed: tuple[str, ...] | None = None
        if self._lease is None:
            self.fixed = checked_leases(task_name)
        elif not callable(self._lease) and not self._checked_placeholders(self._lease):
            self.fixed = checked_leases([template.format() for template in self._lease])

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
        if self.fixed is not None:
            return self.fixed
        if callable(self._lease):
            return checked_leases(self._lease(*args, **kwargs))
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = {**kwargs, **bound.arguments}
        try:
            return checked_leases([template.format_map(values) for template in self._lease or ()])
        except KeyError as missing:
            raise TypeError(f"The lease name needs {missing}, which this call lacks.") from None

    def _checked_placeholders(self, templates: tuple[str, ...]) -> set[str]:
        names = {
            re.split(r"[.\[]", field)[0]
            for template in templates
            for _, field, _, _ in Formatter().parse(template)
            if field is not None
        }
        parameters = self._signature.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name in sorted(names):
            if name not in parameters and not (takes_any and name.isidentifier()):
                raise ValueError(
                    f"lease uses {{{name}}}, which is not an argument of the task "
                    f"(it takes: {', '.join(parameters) or 'nothing'})."
                )
        return names
