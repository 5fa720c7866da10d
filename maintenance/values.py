"""Times and errors, between what users see and what the rules count in."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import timezone


def utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def model_datetime(moment: float) -> datetime:
    """As a `DateTimeField` of this project takes it."""
    if settings.USE_TZ:
        return utc(moment)
    return timezone.make_naive(utc(moment), timezone.get_default_timezone())


def first_line(error: BaseException) -> str:
    """Later lines may quote a statement, and with it parked arguments."""
    return str(error).strip().partition("\n")[0]
