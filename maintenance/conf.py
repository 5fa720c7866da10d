"""The `MAINTENANCE` setting, checked and read on first use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import router
from django.dispatch import receiver

from .rules.limits import checked_name, seconds
from .rules.options import OPTION_NAMES, Options
from .rules.rates import Rate
from .times import rate

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Config:
    database: str | None = None
    slots: Mapping[str, int] = field(default_factory=dict)
    rates: Mapping[str, Rate | None] = field(default_factory=dict)
    tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    keep_history: float = 90 * 86400
    notify: tuple[str, ...] = ()
    sweep: bool = True
    watch: bool = False
    ignore_headers: tuple[str, ...] = ()
    deferred_state: str | None = "DEFERRED"
    defaults: Options = field(default_factory=Options)

    def slots_of(self, lease: str) -> int:
        return _matching(self.slots, lease) or 1

    def rate_of(self, lease: str) -> Rate | None:
        return _matching(self.rates, lease)


def is_pattern(name: str) -> bool:
    return not set(name).isdisjoint("*?[")


def _matching(by_pattern: Mapping[str, T], lease: str) -> T | None:
    """An exact name wins over a pattern, and a longer pattern over a shorter one."""
    if lease in by_pattern or not by_pattern:
        return by_pattern.get(lease)
    matches = [pattern for pattern in by_pattern if fnmatchcase(lease, pattern)]
    return by_pattern[max(matches, key=len)] if matches else None


@cache
def config() -> Config:
    parsed, problems = parse(getattr(settings, "MAINTENANCE", {}))
    if problems:
        raise ImproperlyConfigured(" ".join(problems))
    return parsed


@cache
def database_alias() -> str:
    return config().database or router.db_for_write(apps.get_model("maintenance", "Call"))


@receiver(setting_changed)
def _reload(setting: str, **_: object) -> None:
    if setting in ("MAINTENANCE", "DATABASE_ROUTERS"):
        config.cache_clear()
        database_alias.cache_clear()


def parse(setting: object) -> tuple[Config, list[str]]:
    """The valid part of the setting, and a sentence for each wrong key or value."""
    if not isinstance(setting, Mapping):
        return Config(), [f"MAINTENANCE must be a dict, not {type(setting).__name__}."]
    option_keys = {name.upper(): name for name in OPTION_NAMES}
    parsed, problems = Config(), []
    for key, value in setting.items():
        try:
            _known(key, [*_PARSERS, *option_keys], "key")
            if key in option_keys:
                parsed = replace(parsed, defaults=parsed.defaults.given({option_keys[key]: value}))
            else:
                parsed = replace(parsed, **{key.lower(): _PARSERS[key](value)})
        except (TypeError, ValueError) as error:
            problems.append(f"MAINTENANCE[{key!r}]: {error}")
    return parsed, problems


def _known(name: object, known: Iterable[str], what: str) -> None:
    by_lower = {choice.lower(): choice for choice in known}
    if name not in by_lower.values():
        close = get_close_matches(str(name).lower(), by_lower, n=1)
        hint = f"Did you mean {by_lower[close[0]]!r}?" if close else ""
        raise ValueError(
            f"{name!r} is not a known {what}. {hint or 'Use: ' + ', '.join(by_lower.values())}"
        )


def _mapping(value: object, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a dict of {what}, not {type(value).__name__}.")
    return value


def _database(value: Any) -> str:
    _known(value, settings.DATABASES, "database alias")
    return str(value)


def _slots(value: object) -> dict[str, int]:
    slots = dict(_mapping(value, "lease names and slot counts"))
    for name, count in slots.items():
        checked_name(name, "lease name")
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name!r} needs a whole number of slots, 1 or more, not {count!r}.")
    return slots


def _rates(value: object) -> dict[str, Rate | None]:
    rates = {}
    for name, given in _mapping(value, "lease names and rates").items():
        checked_name(name, "lease name")
        try:
            rates[name] = None if given is None else rate(given)
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
    return rates


def _tasks(value: object) -> dict[str, dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for task, options in _mapping(value, "task names and their options").items():
        checked_name(task, "task name")
        try:
            tasks[task] = dict(_mapping(options, "options"))
            for name in options:
                _known(name, OPTION_NAMES, "option")
            Options().given(options)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{task}: {error}") from None
    return tasks


def _notify(value: object) -> tuple[str, ...]:
    targets = [value] if isinstance(value, str) else value or []
    # The message quotes no target: an Apprise URL usually holds a secret.
    if not isinstance(targets, list | tuple) or not all(
        isinstance(target, str) and (target.strip().lower() == "admins" or "://" in target)
        for target in targets
    ):
        raise ValueError('expected "admins", an Apprise URL, or a list of those.')
    return tuple(target.strip() if "://" in target else "admins" for target in targets)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"expected True or False, not {value!r}.")
    return value


def _ignore_headers(value: object) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple | set | frozenset):
        raise TypeError(f"expected a list of header names or patterns, not {value!r}.")
    return tuple(checked_name(pattern, "header name").strip() for pattern in patterns)


def _deferred_state(value: object) -> str | None:
    state = None if value is None else checked_name(value, "state")
    if str(state).upper() in ("SUCCESS", "FAILURE", "REVOKED", "RETRY"):
        raise ValueError(
            f"{state} would say that the call has run or ended. Use None to store none."
        )
    return state


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "DATABASE": _database,
    "SLOTS": _slots,
    "RATES": _rates,
    "TASKS": _tasks,
    "KEEP_HISTORY": lambda value: seconds(value, "KEEP_HISTORY"),
    "NOTIFY": _notify,
    "SWEEP": _flag,
    "WATCH": _flag,
    "IGNORE_HEADERS": _ignore_headers,
    "DEFERRED_STATE": _deferred_state,
}
