"""A watched run. It starts at once and cannot be stopped, and the recorder writes about it."""

import time
from collections.abc import Callable, Sequence

from maintenance.exceptions import Defer, LeaseLost, StoreUnavailableError
from maintenance.rules.arrivals import Arrival
from maintenance.rules.calls import Call
from maintenance.rules.endings import Ending
from maintenance.rules.progress import Report
from maintenance.rules.records import Result
from maintenance.rules.spec import Spec
from maintenance.store import database, holds, watching
from maintenance.store.holds import Finished
from maintenance.store.watching import Sighting

from . import heartbeat, nesting, recorder
from .heartbeat import TAKEN, Renewal
from .hold import Hold, active
from .run import Runner

_DEFERRAL = Ending(Result.FAILED, Defer.__name__)


class WatchedRun(Runner):
    """Call `begin`. Then run the body in `with run:`, or pass what it raised to `end`."""

    def __init__(
        self, spec: Spec, arrival: Arrival, schedules: Sequence[str] = (), *, block: bool = False
    ) -> None:
        super().__init__(spec)
        around = nesting.living(active.get())
        self._life = _SignOfLife(arrival.call)
        self.hold = _WatchedHold(arrival.call, self._life, around, around if block else None)
        self._seen = Sighting(spec, arrival, schedules, time.monotonic())
        self._wanted: Callable[[], bool] | None = None
        self._written: Sighting | None = None
        self._in_doubt = False

    def begin(self, only_if: Callable[[], bool] | None = None) -> None:
        """`only_if` says whether to record the run at all. It is asked in the recorder's thread."""
        if recorder.has_room():
            self._wanted, self._in_doubt = only_if or (lambda: True), bool(only_if)
            recorder.add(self._write)
        if not only_if:
            recorder.wait()  # so that a process that dies at once leaves a trace

    def end(self, error: BaseException | None) -> None:
        if not self._seen.ending:
            self.release(self.classify(error))

    def classify(self, error: BaseException | None) -> Ending:
        ending = super().classify(error)
        return _DEFERRAL if ending.result == Result.DEFERRED else ending

    def release(self, ending: Ending) -> None:
        self._seen = self._seen._replace(ending=ending, ended_at=time.monotonic())
        if self._wanted:
            recorder.add(self._write)
        # A worker lives on. Any other caller may look at the record next.
        if not (database.main.keep_open or self._in_doubt):
            recorder.wait()

    def conclude(self, ending: Ending, finished: Finished | None, lost: LeaseLost | None) -> None:
        if ending is _DEFERRAL:
            raise RuntimeError(f"{self.spec.name!r} takes no lease, so it cannot raise Defer.")

    def _write(self) -> None:
        seen = self._seen
        if seen is self._written or not self._wanted:
            return
        if self._written is None and not self._wanted():
            self._wanted = None
            return
        try:
            watching.record(seen)
        except StoreUnavailableError:
            raise
        except Exception:
            heartbeat.let_go(self._life)  # it is not tried again, and must not look alive for ever
            raise
        self._written = seen
        if seen.ending:
            heartbeat.let_go(self._life)
        else:
            self._life.begin()


class _SignOfLife(Renewal):
    """Renews the run's row, and takes its checkpoints along. It outlasts any outage."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.token, call.options.lease_ttl, "", self._show, time.monotonic())
        self._call = call
        self._report: Report | None = None
        self._unshown = False

    def begin(self) -> None:
        # However long the start took to store, renewing is left to the heartbeat's thread.
        self._renewed_at = time.monotonic()
        heartbeat.keep(self)

    def checkpoint(self, report: Report | None) -> None:
        self._report = report or self._report
        self._unshown, self._renew_at = True, 0

    def lose(self, cause: str) -> None:
        if cause == TAKEN:
            self.lost = cause

    def _show(self) -> bool:
        if not self._unshown:
            return holds.renew(self._call)
        self._unshown = False
        return holds.renew_at_checkpoint(self._call, self._report)


class _WatchedHold(Hold):
    """Its cursor stays in this process, and it never steps aside."""

    def __init__(
        self, call: Call, life: _SignOfLife, outer: Hold | None, part_of: Hold | None
    ) -> None:
        super().__init__(call, 0, outer=outer, part_of=part_of)
        self._life = life
        self._cursor_known = self._inline = True

    def _store(self, text: str | None, report: Report | None) -> None:
        super()._store(text, report)
        self._life.checkpoint(report)
