"""What a deferral tells the outside: one payload for the signal, the log and the Celery state."""

import logging
import time
from dataclasses import dataclass
from datetime import datetime

from .rules.records import Streak
from .signals import task_deferred
from .values import utc

logger = logging.getLogger("maintenance")

_LOG_EVERY_SECONDS = 300
_last_logged: dict[tuple[str, str, str], float] = {}


@dataclass(frozen=True, slots=True)
class DeferralOutcome:
    """The streak's fields are None if it could not be read or written, and never guessed."""

    task_name: str
    reason: str
    blocked_by: str = ""
    deferred_since: datetime | None = None
    deferred_at: datetime | None = None
    count: int | None = None

    @classmethod
    def of(cls, task_name: str, streak: Streak) -> "DeferralOutcome":
        return cls(
            task_name=task_name,
            reason=str(streak.reason),
            blocked_by=streak.blocked_by,
            deferred_since=utc(streak.since),
            deferred_at=utc(streak.latest),
            count=streak.count,
        )

    def as_dict(self) -> dict[str, str | int]:
        """Ready for JSON, and without what is not known."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {
            name: value.isoformat() if isinstance(value, datetime) else value
            for name, value in values.items()
            if value
        }

    def __str__(self) -> str:
        blocker = f", blocked by {self.blocked_by!r}" if self.blocked_by else ""
        since = self.deferred_since
        streak = f", waiting since {since.isoformat(timespec='seconds')}" if since else ""
        return f"{self.task_name!r} deferred: {self.reason!r}{blocker}{streak}"


def announce(outcome: DeferralOutcome, cause: Exception | None = None) -> None:
    key = (outcome.task_name, outcome.blocked_by, outcome.reason)
    now = time.monotonic()
    if key not in _last_logged or now - _last_logged[key] >= _LOG_EVERY_SECONDS:
        if len(_last_logged) >= 10_000:
            _last_logged.clear()
        _last_logged[key] = now
        extra = {"outcome": outcome.as_dict(), "dedup_key": key}
        if cause:
            logger.warning("%s (%s)", outcome, cause, extra=extra)
        else:
            logger.info("%s", outcome, extra=extra)
    task_deferred.send_robust(DeferralOutcome, outcome=outcome)
