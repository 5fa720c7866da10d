"""The watched runs that Celery traces: in a worker, or eagerly."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from maintenance.rules.arrivals import Arrival
from maintenance.rules.endings import Ending
from maintenance.runtime.watched import WatchedRun

from . import results
from .guard import guard_of


class TracedRun(WatchedRun):
    def __init__(self, task: Any, arrival: Arrival, schedules: Sequence[str]) -> None:
        super().__init__(guard_of(task).spec, arrival, schedules)
        self._task = task

    def classify(self, error: BaseException | None) -> Ending:
        results.note_stored_failure(self._task, self.hold, error)
        return super().classify(error)


#: By request. As an attribute of the request, a run would be copied into a retry's headers.
traced = WeakKeyDictionary[Any, TracedRun]()
