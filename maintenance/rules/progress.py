"""How far a call has come, and when it should be done."""

from decimal import Decimal
from math import floor
from numbers import Real
from typing import NamedTuple

from .limits import CENTURY

#: Counts are stored as floats, which are exact up to here.
_LARGEST = 2**53


class Report(NamedTuple):
    """What a body passes to `checkpoint`."""

    done: float
    total: float | None


class Progress(NamedTuple):
    """A call's latest report, and the one that its rate is measured from."""

    done: float
    total: float | None
    reported_at: float
    first_done: float
    first_reported_at: float

    @property
    def fraction(self) -> float | None:
        if self.total is None:
            return None
        return self.done / self.total if self.total else 1

    @property
    def percent(self) -> int | None:
        """Rounded down, so that 100 means done."""
        return None if self.fraction is None else floor(round(100 * self.fraction, 9))

    @property
    def rate(self) -> float | None:
        """Per second. Time spent parked counts, since the rest will have to take turns too."""
        gained, seconds = self.done - self.first_done, self.reported_at - self.first_reported_at
        return gained / seconds if gained > 0 and seconds > 0 else None

    @property
    def expected_end(self) -> float | None:
        if self.total is None or self.rate is None:
            return None
        left = (self.total - self.done) / self.rate
        # A date centuries away tells nothing, and may be more than a datetime can hold.
        return self.reported_at + left if left < CENTURY else None


def checked_report(done: object, total: object) -> Report | None:
    if done is None:
        if total is not None:
            raise TypeError("checkpoint() got `total` without `done`.")
        return None
    report = Report(_count(done, "done"), None if total is None else _count(total, "total"))
    if report.total is not None and report.done > report.total:
        raise ValueError(f"checkpoint() got done={done}, which is more than total={total}.")
    return report


def _count(value: object, name: str) -> float:
    # Only the type is named: a wrong value may be one of the task's arguments.
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise TypeError(f"checkpoint()'s `{name}` must be a number, not {type(value).__name__}.")
    if value != value or value < 0 or not value <= _LARGEST:
        raise ValueError(f"checkpoint()'s `{name}` must be from 0 to {_LARGEST:,}, not {value}.")
    return float(value)
