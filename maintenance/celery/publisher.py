"""Carries out the effects of a decision that has committed."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from celery import Celery
from kombu.exceptions import (
    ContentDisallowed,
    DecodeError,
    EncodeError,
    OperationalError,
    SerializerNotInstalled,
)

from maintenance.exceptions import StoreUnavailableError
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules.calls import Call
from maintenance.rules.decision import Effects
from maintenance.rules.records import Reason
from maintenance.rules.stages import Dropped, Granted
from maintenance.store import outbox
from maintenance.store.transactions import StoredMessage

from . import apps, companions, format_1, internals, messages, revocation, routing
from .messages import WAKE_HEADER, Message
from .revocation import Revocation

logger = logging.getLogger("maintenance")

UNDECODABLE = (
    *(ContentDisallowed, DecodeError, EncodeError, SerializerNotInstalled),
    *(LookupError, TypeError, ValueError),
)
#: Messages in memory at once. Each may have 1 MB.
_BATCH = 20


def carry_out(effects: Effects) -> None:
    """Send its wakes, end its dropped calls and announce its deferrals. Nothing here raises.

    Whatever fails, or is cut short by a crash, is still in the database for a sweeper to repeat.
    """
    pending = deque([effects])
    while pending:
        current = pending.popleft()
        # Wakes first: a lease is standing idle for each.
        calls = sorted(current.outbox, key=lambda call: isinstance(call.state, Dropped))
        unreachable: set[str] = set()
        with suppress(StoreUnavailableError):
            for start in range(0, len(calls), _BATCH):
                _deliver(calls[start : start + _BATCH], current, unreachable, pending.append)
        for call, streak in current.deferrals:
            announce(DeferralOutcome.of(call.task, streak))


def message_of(app: Celery, call: Call, stored: StoredMessage) -> Message:
    """Raises one of `UNDECODABLE` if a worker could not read it, and so would throw it away."""
    if not stored.metadata:
        return format_1.message_from(app, call.task, stored)
    message = Message.of(stored)
    messages.payload_of(app, message)
    return message


def _goes_ahead(app: Celery, call: Call) -> bool:
    """Only a grant's first wake. An unclaimed one must show in the queue that autoscalers watch."""
    first = isinstance(call.state, Granted) and call.wake.wakes == 1
    # A deploy may have changed the task since its call was parked.
    task = internals.registered_tasks(app).get(call.task)
    return first and companions.suits(task, routing.driver_of(app))


def _deliver(
    calls: list[Call],
    effects: Effects,
    unreachable: set[str],
    effects_to: Callable[[Effects], object],
) -> None:
    stored = outbox.messages([call.id for call in calls], effects)
    unsent, undecodable, dropped = [], [], []
    # A call without a message has run, or been discarded, in the meantime.
    for call in (call for call in calls if call.id in stored):
        app = apps.find(call.origin.app, call.task)
        # One timeout on a dead broker is enough.
        if app is None or call.origin.app in unreachable:
            unsent.append(call.id)
            continue
        message = None
        with suppress(*UNDECODABLE):
            message = message_of(app, call, stored[call.id])
        try:
            if isinstance(call.state, Dropped):
                ended = Revocation.of(
                    app, call.task, call.origin.task_id, message, call.state.cause
                )
                ended.store_state()
                dropped.append((call, ended))
            elif message:
                if message.accompanied and not _goes_ahead(app, call):
                    message = message._replace(accompanied="")
                messages.send_again(app, message, {WAKE_HEADER: f"{call.id}@{effects.now}"})
            else:
                undecodable.append(call.id)
        except Exception as error:  # each transport and backend has its own errors
            name = type(error).__name__
            logger.warning("Could not reach Celery for %r (%s); will try again.", call.task, name)
            # Anything else may be this one call's trouble, and keeps its own, slower timer.
            if isinstance(error, OperationalError | OSError):
                unreachable.add(call.origin.app)
                unsent.append(call.id)
    ours = outbox.discard([call for call, _ in dropped])
    revocation.announce(ended for call, ended in dropped if call.id in ours)
    if unsent:
        outbox.resend_soon(unsent, effects_to)
    if undecodable:
        outbox.postpone(undecodable, Reason.UNDECODABLE, effects_to)
