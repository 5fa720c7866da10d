"""Which calls are twins: those with the same task, arguments, queue and headers."""

import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import translate
from functools import lru_cache
from inspect import Signature
from typing import Any

from .digests import digest

#: Headers that differ in every message and identify nothing.
_PER_MESSAGE = (
    # Tracing
    *("traceparent", "tracestate", "baggage", "b3", "x-b3-*", "uber-trace-id", "ot-*", "sentry-*"),
    *("newrelic", "elasticapm", "elastic-apm-*", "x-datadog-*", "x-instana-*", "x-amzn-trace-id*"),
    *("x-cloud-trace-context*", "__django_structlog__*", "django_guid"),
    *("correlation[-_]id", "x-correlation[-_]id", "request[-_]id", "x-request[-_]id"),
    # Timing
    *("scout_task_start", "run_at", "published_at", "enqueued_at", "sent_at", "x-request-start"),
    # How a schedule's call came to be sent
    *("celery_beat_task", "maintenance_by_hand"),
    # Signing
    *("signature", "*[-_]signature", "hmac", "*[-_]hmac", "x-nonce"),
    # RabbitMQ's own
    *("x-death", "x-first-death-*", "x-last-death-*", "x-delivery-count", "x-acquired-count"),
    "x-delay",
)
_PLAIN = (str, bytes, int, float, type(None))


def identifying(headers: Mapping[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """The headers that tell one call from another. `ignored` has the project's own patterns."""
    nested = headers.get("headers")  # Sentry repeats the headers in one of this name
    merged = {**headers, **(nested if isinstance(nested, dict) else {})}
    per_message = _matcher(ignored).match
    return {k: v for k, v in merged.items() if k != "headers" and not per_message(str(k))}


def twin_key(task: str, app: str | None, headers: Mapping[str, Any], queue: str, call: str) -> str:
    """The first half stands for the series of ticks, and the second for arguments and queue."""
    return in_series(digest(queue, call)[:16], task, app, headers)


def in_series(twin: str, task: str, app: str | None, headers: Mapping[str, Any]) -> str:
    """A twin key with the same arguments and queue, in the series that has these headers."""
    series = digest(task, app, sorted((name, _canonical(value)) for name, value in headers.items()))
    return series[:16] + twin[-16:]


def bound_arguments(signature: Signature, args: Any, kwargs: Any) -> str:
    """The same text for `f(1)`, `f(x=1)` and, if that is the default, `f()`."""
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:  # the body will raise this too
        return _canonical([args, kwargs])
    values = {name: _canonical(value) for name, value in given.items()}
    for name, parameter in signature.parameters.items():
        if name in values and parameter.default is not parameter.empty:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                if values[name] == _canonical(parameter.default):
                    del values[name]
    return repr(values)


def is_plain(value: object) -> bool:
    """Whether a schedule could hold it. Comparing anything else might run a project's code."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN)


def _canonical(value: object) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if type(value) is dict:
        pairs = (f"{_canonical(key)}:{_canonical(item)}" for key, item in value.items())
        return f"<{','.join(sorted(pairs))}>"
    if type(value) is list or type(value) is tuple:
        return f"({','.join(map(_canonical, value))})"
    if type(value) is set:
        return f"{{{','.join(sorted(map(_canonical, value)))}}}"
    # Not repr(): two different objects can share one, and then a call would be lost.
    return digest(pickle.dumps(value))


@lru_cache(maxsize=8)
def _matcher(ignored: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, (*_PER_MESSAGE, *ignored))), re.IGNORECASE)
