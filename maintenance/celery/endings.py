"""What the exceptions that steer Celery mean for a run."""

from celery.exceptions import Ignore, Reject, Retry

from maintenance.rules.records import Result


def result_of(error: BaseException) -> Result | None:
    """None for any other exception."""
    match error:
        case Retry():
            return Result.RETRIED
        case Reject() if vars(error)["requeue"]:
            return Result.REQUEUED
        case Ignore():
            # Task.replace() ends this way: its own part is done, and the rest is another call's.
            return Result.SUCCEEDED if error.args == ("Replaced by new task",) else Result.IGNORED
    return None
