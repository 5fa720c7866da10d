"""Times and errors, between what users see and what the rules count in."""

from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.utils import timezone


def utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def iso(moment: float | None) -> str | None:
    return None if moment is None else utc(moment).isoformat()


def present(**fields: object) -> dict[str, Any]:
    """For JSON, which leaves out what does not apply or is not known."""
    return {name: value for name, value in fields.items() if value not in (None, "")}


def model_datetime(moment: float) -> datetime:
    """As a `DateTimeField` of this project takes it."""
    if settings.USE_TZ:
        return utc(moment)
    return timezone.make_naive(utc(moment), timezone.get_default_timezone())


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def first_line(error: BaseException) -> str:
    """Later lines may quote a statement, and with it parked arguments."""
    return str(error).strip().partition("\n")[0]
