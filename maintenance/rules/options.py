"""A guarded task's options: the one place that defines each, with its default and its check."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from math import inf
from typing import Any, TypeVar

from .leases import listed_once
from .limits import checked_name, seconds
from .window import crontab_text, window_from

T = TypeVar("T")
#: Under this, an ordinary scheduling delay would cost a healthy holder its lease.
_SHORTEST_TTL = 1


def _lease(value: Any, name: str) -> Any:
    if value in ([], ()):  # watched
        return ()
    return value if value is None or callable(value) else listed_once(value)


def _key(value: Any, name: str) -> Any:
    return value if value is None or callable(value) else checked_name(value, name)


def _ttl(value: object, name: str) -> float:
    if (ttl := seconds(value, name)) < _SHORTEST_TTL:
        raise ValueError(f"{name} must be at least {_SHORTEST_TTL} second, not {value!r}.")
    return ttl


def _window(value: object, name: str) -> str:
    try:
        text = "" if value is None else crontab_text(value, "UTC")
    except AttributeError:
        raise TypeError(f"{name} must be a celery.schedules.crontab, not {value!r}.") from None
    window, now = window_from(text), time.time()
    if window and not window.is_open(now) and window.next_change(now) == inf:
        raise ValueError(f"{name} {value!r} never opens.")
    return text


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def _seconds_or_none(value: object, name: str) -> float | None:
    return None if value is None else seconds(value, name)


_seconds_or_zero = partial(seconds, zero=True)


def _option(default: T, check: Callable[[Any, str], object]) -> T:
    """`check` takes the user's value and the option's name, and returns the value to keep."""
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """docs/reference.md explains them. They are stored as JSON with each task and each call."""

    # A `Spec` takes these two out, since a callable cannot be stored.
    lease: tuple[str, ...] | Callable[..., object] | None = _option(None, _lease)  # noqa: RUF009
    key: str | Callable[..., object] | None = _option(None, _key)  # noqa: RUF009

    max_wait: float = _option(3600.0, seconds)
    max_hold: float = _option(3600.0, seconds)
    lease_ttl: float = _option(60.0, _ttl)
    time_slice: float = _option(300.0, _seconds_or_zero)
    window: str = _option("", _window)
    stay_in_window: bool = _option(False, _flag)
    min_interval: float | None = _option(None, _seconds_or_none)
    merge: bool = _option(False, _flag)
    stale_after: float | None = _option(None, _seconds_or_none)
    stall_after: float | None = _option(None, _seconds_or_none)
    direct_wait: float = _option(0.0, _seconds_or_zero)

    def given(self, values: Mapping[str, Any]) -> "Options":
        """With the user's values. Raises `TypeError` or `ValueError`, naming the cause."""
        return replace(self, **{name: _CHECKS[name](value, name) for name, value in values.items()})


_CHECKS = {option.name: option.metadata["check"] for option in fields(Options)}
OPTION_NAMES = tuple(_CHECKS)
#: The options that a watched task may have. The others hold a call back or drop it.
_WHILE_WATCHED = ("key", "max_wait", "max_hold", "lease_ttl", "stale_after", "stall_after")


def watched(options: Options, given: Mapping[str, Any]) -> Options:
    """For a task that takes no lease. `given` are its own options, as against the project's."""
    kept = Options(lease=(), **{name: getattr(options, name) for name in _WHILE_WATCHED})
    if useless := [name for name in given if getattr(options, name) != getattr(kept, name)]:
        raise ValueError(
            f"{', '.join(useless)} cannot go with lease=[], which never holds a call back."
        )
    return kept


@lru_cache(maxsize=4096)
def options_text(options: Options) -> str:
    values = {
        name: value for name, value in asdict(options).items() if name not in ("lease", "key")
    }
    return json.dumps(values, separators=(",", ":"))


@lru_cache(maxsize=4096)
def options_from(text: str) -> Options:
    """Options that only a newer release knows are skipped, so a rolling deploy breaks nothing."""
    return Options(**{name: value for name, value in json.loads(text).items() if name in _CHECKS})
