"""What guarded code may raise or catch."""

from datetime import timedelta

from .outcomes import DeferralOutcome
from .rules.limits import checked_name, seconds


class Defer(BaseException):
    """Raise in a task's body to give the lease back and run again later, without a retry.

    Like the other control exceptions it is no `Exception`, so `except Exception` and
    `autoretry_for` let it through.
    """

    def __init__(self, reason: str, retry_after: float | timedelta = 60) -> None:
        super().__init__(reason, retry_after)
        self.reason = checked_name(reason, "reason to defer")
        self.retry_after = seconds(retry_after, "retry_after", zero=True)


class LeaseLost(BaseException):
    """Raised in a body whose lease was taken, released by force, or could not be renewed."""


class Deferred(Exception):
    """A direct call, an eager call or a `hold()` got no turn, or left as its window closed."""

    def __init__(self, outcome: DeferralOutcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class StepAside(BaseException):
    """Unwinds a body at a checkpoint, so that its call can be parked."""

    def __init__(self, successor: str = "", *, window_closed: bool = False) -> None:
        super().__init__(successor)
        self.successor, self.window_closed = successor, window_closed


class Cancelled(BaseException):
    """Unwinds a body at a checkpoint, because an operator has cancelled its call."""


class CancelledError(Cancelled, Exception):
    """What the caller of a cancelled direct call or `hold()` block gets."""


class LeaseLostError(LeaseLost, Exception):
    """`LeaseLost` outside its hold, where a worker would take a `BaseException` for its own end."""


class StoreUnavailableError(Exception):
    """The lease database is unreachable, busy past its timeout, or not migrated."""


class OperationError(Exception):
    """An operator's action was refused, and changed nothing."""
