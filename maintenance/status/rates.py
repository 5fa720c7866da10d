"""How much of a lease's rate is used, and who waits for it."""

from collections.abc import Iterable
from typing import NamedTuple

from maintenance.conf import config
from maintenance.rules.calls import Call
from maintenance.rules.rates import Rate, StartLog
from maintenance.rules.stages import Throttled
from maintenance.wording import duration, plural


class RateUse(NamedTuple):
    rate: Rate
    used: int  # starts in the period that ends now
    frees_at: float | None  # when it allows another start, if it is used up
    waiters: list[Call]  # those at the front of the queue that wait for it, in order

    def __str__(self) -> str:
        return f"{self.used:,} of {self.rate.starts:,} per {_period(self.rate)}"


def rate_use(lease: str, log: StartLog, waiters: Iterable[Call], now: float) -> RateUse | None:
    if not (rate := config().rate_of(lease)):
        return None
    used = log.used(rate, now)
    frees_at = log.freed_at(used - rate.starts + 1, rate, now) if used >= rate.starts else None
    return RateUse(rate, used, frees_at, [call for call in waiters if awaited_rate(call) == lease])


def awaited_rate(call: Call) -> str:
    """The lease whose rate the call waits for, if there is one."""
    return call.state.rated_leases[-1] if isinstance(call.state, Throttled) else ""


def describe_rate(lease: str, rate: Rate, used: int | None) -> str:
    spent = "" if used is None else f", with {used:,} used"
    return f"RATES allows `{lease}` {plural(rate.starts, 'start')} per {_period(rate)}{spent}."


def describe_rate_wait(call: Call, now: float) -> str:
    """Like "waits for the rate of `api`, for at least 4 s more". Empty if it does not."""
    if not isinstance(call.state, Throttled):
        return ""
    left = call.state.throttled_until - now
    when = f"for at least {duration(left)} more" if left > 0 else "and its turn is due"
    return f"waits for the rate of `{awaited_rate(call)}`, {when}"


def _period(rate: Rate) -> str:
    units = {1: "second", 60: "minute", 3600: "hour", 86400: "day"}
    seconds = rate.seconds
    return units.get(int(seconds), duration(seconds)) if seconds % 1 == 0 else f"{seconds:g} s"
