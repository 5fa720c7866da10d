"""What has to happen once a decision has committed."""

import logging
from collections import deque
from contextlib import suppress
from typing import Any, TypeVar

from celery import Celery
from celery.app.task import Context
from kombu.exceptions import ContentDisallowed, DecodeError, EncodeError, SerializerNotInstalled

from maintenance import celery_apps
from maintenance.exceptions import StoreUnavailableError
from maintenance.outcomes import DeferralOutcome, announce
from maintenance.rules.records import Call, Reason, Stage
from maintenance.store import upkeep
from maintenance.store.deciding import Decided, Parcel

from . import parcels, results

T = TypeVar("T")
logger = logging.getLogger("maintenance")


def follow_up(decided: Decided[T]) -> T:
    """Send its wakes, mark its dropped calls and announce its deferrals. Nothing here raises.

    Whatever fails, or is cut short by a crash, is still in the database for a sweeper to repeat.
    """
    pending: deque[Decided[Any]] = deque([decided])
    while pending:
        current = pending.popleft()
        if current.mail:
            with suppress(StoreUnavailableError):
                pending += _deliver(current)
        for call, streak in current.board.deferrals:
            announce(DeferralOutcome.of(call.task, streak))
    return decided.value


def _deliver(decided: Decided[Any]) -> list[Decided[None]]:
    marked, unsent, undecodable = [], [], []
    # Wakes first: a lease is standing idle for each.
    for call, parcel in sorted(decided.mail, key=lambda mail: mail[0].stage == Stage.DROPPED):
        app = celery_apps.find(call.app, call.task)
        contents = _contents(app, parcel)
        try:
            if app is None:
                unsent.append(call.id)
            elif call.stage == Stage.DROPPED:
                _mark_dropped(app, call, contents)
                marked.append(call.id)
            elif parcel is None or contents is None:
                undecodable.append(call.id)
            elif unsent:  # one timeout on a dead broker is enough
                unsent.append(call.id)
            else:
                if call.yielded:
                    contents.options["expires"] = None
                stamp = f"{call.id}@{decided.board.now}"
                parcels.wake(app, call.task, contents, parcel.serializer, stamp)
        except (EncodeError, SerializerNotInstalled):
            undecodable.append(call.id)
        except Exception as error:
            logger.warning(
                "Could not reach Celery for %r (%s); will try again.",
                call.task,
                type(error).__name__,
            )
            if call.stage != Stage.DROPPED:
                unsent.append(call.id)
    if marked:
        upkeep.discard(marked)
    later = [upkeep.resend_soon(unsent)] if unsent else []
    if undecodable:
        later.append(upkeep.shelve(undecodable, Reason.UNDECODABLE))
    return later


def _contents(app: Celery | None, parcel: Parcel | None) -> parcels.Contents | None:
    if app and parcel:
        with suppress(ContentDisallowed, DecodeError, TypeError):
            return parcels.Contents(*parcels.unpack(parcel, app))
    return None


def _mark_dropped(app: Celery, call: Call, contents: parcels.Contents | None) -> None:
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
