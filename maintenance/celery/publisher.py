"""What has to happen once a decision has committed."""

import logging
from collections import deque
from contextlib import suppress
from typing import Any, TypeVar

from celery import Celery
from celery.app.task import Context
from kombu.exceptions import (
    ContentDisallowed,
    DecodeError,
    EncodeError,
    OperationalError,
    SerializerNotInstalled,
)

from maintenance.exceptions import StoreUnavailableError
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules.records import Call, Reason, Stage
from maintenance.store import sweeping
from maintenance.store.transactions import Decided, StoredMessage

from . import apps as celery_apps
from . import messages, results

T = TypeVar("T")
logger = logging.getLogger("maintenance")


class _UndecodableError(Exception):
    pass


def follow_up(decided: Decided[T]) -> T:
    """Send its wakes, mark its dropped calls and announce its deferrals. Nothing here raises.

    Whatever fails, or is cut short by a crash, is still in the database for a sweeper to repeat.
    """
    pending: deque[Decided[Any]] = deque([decided])
    while pending:
        current = pending.popleft()
        if current.decision.outbox:
            with suppress(StoreUnavailableError):
                pending += _deliver(current)
        for call, streak in current.decision.deferrals:
            announce(DeferralOutcome.of(call.task, streak))
    return decided.value


def _deliver(decided: Decided[Any]) -> list[Decided[None]]:
    stored = sweeping.parcels([call.id for call in decided.decision.outbox])
    # A call without one has run, or been marked, in the meantime.
    mail = [(call, stored[call.id]) for call in decided.decision.outbox if call.id in stored]
    unreachable: set[str] = set()
    unsent, undecodable, marked = [], [], []
    # Wakes first: a lease is standing idle for each.
    for call, parcel in sorted(mail, key=lambda item: item[0].stage == Stage.DROPPED):
        try:
            app = celery_apps.find(call.app, call.task)
            # One timeout on a dead broker is enough.
            if app is None or call.app in unreachable:
                unsent.append(call.id)
            elif call.stage == Stage.DROPPED:
                _mark_dropped(app, call, parcel)
                marked.append(call)
            else:
                _wake(app, call, parcel, decided.decision.now)
        except _UndecodableError:
            undecodable.append(call.id)
        except Exception as error:  # each transport and backend has its own errors
            name = type(error).__name__
            logger.warning("Could not reach Celery for %r (%s); will try again.", call.task, name)
            # Anything else may be this one call's trouble, and keeps its own, slower timer.
            if isinstance(error, OperationalError | OSError):
                unreachable.add(call.app)
                unsent.append(call.id)
    sweeping.discard(marked)
    later = [sweeping.resend_soon(unsent)] if unsent else []
    return [*later, sweeping.postpone(undecodable, Reason.UNDECODABLE)] if undecodable else later


def _wake(app: Celery, call: Call, parcel: StoredMessage, now: float) -> None:
    contents = _contents(app, parcel)
    if contents is None:
        raise _UndecodableError
    if call.expires_at is None:  # waived, as for work that has begun
        contents.options["expires"] = None
    try:
        messages.wake(app, call.task, contents, parcel.serializer, f"{call.id}@{now}")
    except (EncodeError, SerializerNotInstalled):
        raise _UndecodableError from None


def _contents(app: Celery, parcel: StoredMessage) -> messages.Contents | None:
    with suppress(ContentDisallowed, DecodeError, TypeError):
        return messages.Contents(*messages.unpack(parcel, app))
    return None


def _mark_dropped(app: Celery, call: Call, parcel: StoredMessage) -> None:
    contents = _contents(app, parcel)
    options = contents.options if contents else {}
    request = Context(
        id=options.get("task_id", call.task_id),
        task=call.task,
        headers=options.get("headers") or {},
        group=options.get("group_id"),
        **{key: options.get(key) for key in ("group_index", "chord", "chain", "reply_to")},
        correlation_id=call.task_id,
    )
    task = app.tasks.get(call.task)
    ignore_result = options.get("ignore_result", False)
    results.mark_dropped((task or app).backend, request, call.reason, ignore_result=ignore_result)
