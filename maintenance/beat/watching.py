"""Follows the runs of watched tasks through Celery's signals, which leaves each task as it is."""

import sys
import time
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from celery import signals, states

from maintenance.celery import internals, pool
from maintenance.celery.guard import guard_of, is_watched
from maintenance.celery.incoming import BY_HAND_HEADER, SCHEDULE_HEADER, is_from_beat
from maintenance.celery.task import LeasedTask
from maintenance.celery.watched import TracedRun, traced
from maintenance.rules.arrivals import Arrival
from maintenance.rules.calls import Kind, Origin
from maintenance.rules.leases import Leases
from maintenance.rules.limits import storable
from maintenance.runtime import recorder
from maintenance.runtime.inline import inline_call, this_process
from maintenance.store import watching

from . import entries
from .entries import Sent

#: For this long after a task gets its first schedule, a call sent by hand may go unrecorded.
_FRESH_SECONDS = 5.0


class _TasksOnRecord:
    """Tells a scheduled task's other calls from those of the tasks that nobody watches."""

    def __init__(self) -> None:
        self.names, self._read_at = frozenset[str](), -inf

    def may_have(self, task: str) -> bool:
        return task in self.names or self._is_old()

    def has(self, task: str) -> bool:
        """For the recorder's thread, since it may read the database."""
        if task not in self.names and self._is_old():
            self.names, self._read_at = watching.tasks_on_record(), time.monotonic()
        return task in self.names

    def _is_old(self) -> bool:
        return time.monotonic() - self._read_at >= _FRESH_SECONDS


_on_record = _TasksOnRecord()


def connect() -> None:
    signals.task_prerun.connect(_begin)
    signals.task_postrun.connect(_end)
    signals.worker_process_shutdown.connect(recorder.finish)


def _begin(task: Any, args: Any, kwargs: Any, **_: Any) -> None:
    if not is_watched(task):
        return
    request = task.request
    headers = internals.headers_of(request)
    from_beat = is_from_beat(headers)
    if from_beat:
        _on_record.names |= {task.name}
    sure = from_beat or isinstance(task, LeasedTask) or task.name in _on_record.names
    # During an outage, the calls of busy tasks that nobody watches must not crowd out the rest.
    if not (sure or (_on_record.may_have(task.name) and recorder.has_room(share=0.1))):
        return
    arrival, schedules = _described(
        task, Sent(args or (), kwargs or {}, headers), from_beat=from_beat
    )
    run = traced[request] = TracedRun(task, arrival, schedules)
    run.begin(None if sure else partial(_on_record.has, task.name))


def _end(task: Any, retval: Any, state: str | None, **_: Any) -> None:
    if traced and (run := traced.pop(task.request, None)):
        # With no state, the exception is one that Celery lets through, and is still on its way.
        run.end(None if state == states.SUCCESS else retval if state else sys.exception())


def _described(task: Any, sent: Sent, *, from_beat: bool) -> tuple[Arrival, list[str]]:
    """The call, and the schedules that it is a tick of."""
    guard, request = guard_of(task), task.request
    call, schedules = inline_call(guard.spec, Leases()), []
    arrival = Arrival(call=call, process=this_process())
    with suppress(Exception):  # whatever its arguments hold, the call runs
        if SCHEDULE_HEADER in sent.headers:
            schedules = [storable(sent.headers[SCHEDULE_HEADER])]
        elif from_beat:
            schedules, sent = entries.senders_of(task, sent)
        if from_beat or guard.key:
            call.job = sent.job(task) or call.job
        else:
            arrival.possible_job = guard.possible_job(*sent)
    is_tick = from_beat and not (request.retries or BY_HAND_HEADER in sent.headers)
    if not request.is_eager:
        call.kind = Kind.TICK if is_tick else Kind.CALL
        arrival.process = pool.process_of(request)
    call.origin = Origin(storable(request.id), guard.spec.app or "")
    return arrival, schedules if is_tick else []
