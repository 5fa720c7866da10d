"""What the exceptions that steer Celery mean for a run."""

from celery.exceptions import Ignore, Reject, Retry

from maintenance.rules.records import Result

from .internals import is_replacement, requeues


def result_of(error: BaseException) -> Result | None:
    """None for any other exception."""
    match error:
        case Retry():
            return Result.RETRIED
        case Reject() if requeues(error):
            return Result.REQUEUED
        case Ignore():
            # Task.replace() ends this way: its own part is done, and the rest is another call's.
            return Result.SUCCEEDED if is_replacement(error) else Result.IGNORED
    return None
