"""Finds the holds and pauses that code runs under: its own process's, or its parent program's."""

import os
from contextlib import suppress
from dataclasses import replace

from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.calls import Call, Kind
from maintenance.store import holds

from .hold import Hold, chain

#: Names the holds that a program runs under, so that its own calls can re-enter them.
HOLD_VARIABLE = "MAINTENANCE_HOLD"
#: Names the pauses that were made for a program, and so do not hold back its own calls.
PAUSE_VARIABLE = "MAINTENANCE_PAUSE"


def environment(held: Hold) -> dict[str, str]:
    """What a subprocess needs to run within this hold."""
    owners = [link._call for link in chain(held) if link._call.leases]
    return {HOLD_VARIABLE: ",".join(f"{c.id}/{c.token}" for c in owners)} if owners else {}


def living(innermost: Hold | None) -> Hold | None:
    """A copied context or a forked process can carry a hold past its end."""
    for link in chain(innermost):
        owners = [owner._call for owner in chain(link) if owner._renewal]
        if not link._ended and (
            link._pid == os.getpid() or all(_live_call(c.id, c.token) for c in owners)
        ):
            return link
    return None


def _live_call(call_id: str, token: str) -> Call | None:
    with suppress(StoreUnavailableError):
        return holds.live_hold(call_id, token)
    return None


def inherited() -> Hold | None:
    """The live holds of the program that started this one. Ended ones count for nothing."""
    outer = None
    for reference in filter(None, os.environ.get(HOLD_VARIABLE, "").split(",")):
        call_id, _, token = reference.partition("/")
        if call := _live_call(call_id, token):
            outer = Hold(replace(call, kind=Kind.INLINE), call.hold.fence, outer=outer)
    return outer


def pauses() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(PAUSE_VARIABLE, "").split(",")))
