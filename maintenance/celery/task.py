"""The base class of guarded tasks."""

from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from celery import VERSION, Task, states
from celery.contrib.django.task import DjangoTask
from celery.exceptions import Ignore

from maintenance.runtime.hold import active
from maintenance.runtime.inline import guarded

from . import internals, results, revocation
from .gate import Gate, is_spare
from .guard import guard_of, is_watched
from .incoming import IncomingMessage
from .watched import traced

if TYPE_CHECKING:
    _Base = DjangoTask[..., Any]
else:
    _Base = DjangoTask

_START_PENDING = "_maintenance_before_start"
#: The message that a worker is tracing, until the call that it stands for takes it.
_arriving: ContextVar[IncomingMessage | None] = ContextVar("maintenance_arriving", default=None)


class LeasedTask(internals.WrapsTracer, _Base):
    """Runs only while it holds its lease, and otherwise waits its turn in the database.

    It keeps the app's `task_cls`. To use another base class, list `LeasedTask` before it. Either
    way, that class's `before_start` and `__call__` run under the lease, and not for a deferral.
    """

    #: False for a task guarded by `MAINTENANCE["TASKS"]`, whose attributes are not our options.
    _declares_options = True
    #: The task's `track_started`, once the gate has taken that over.
    _reports_start = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Celery's decorator uses `base` instead of the app's class. Put that class back, unless
        # the task would not have had it without us either.
        app = internals.decorating_app(cls)
        others = (base for base in cls.__mro__ if base not in LeasedTask.__mro__)
        foreign = any(issubclass(c, Task) and not issubclass(c, LeasedTask) for c in others)
        if app and not foreign and not issubclass(app.Task, LeasedTask):
            cls.__bases__ += (app.Task,)
        super().__init_subclass__(**kwargs)

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        vars(self.request)[_START_PENDING] = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request, guard, incoming = self.request, guard_of(self), _arriving.get()
        start_pending = vars(request).pop(_START_PENDING, False)

        def body() -> Any:
            if start_pending:
                super(LeasedTask, self).before_start(request.id or "", args, kwargs)
            return self._call_unguarded(args, kwargs)

        if guard.spec.watched and (run := traced.pop(request, None)):
            with run:
                return body()
        if incoming and not (request.called_directly or request.is_eager):
            _arriving.set(None)  # a task that calls itself makes a direct call
            try:
                return Gate(self, guard, incoming).run(args, kwargs, body)
            except Ignore as ignore:
                # Celery formats its traceback twice, which costs as much as the deferral did.
                ignore.__traceback__ = ignore.__cause__ = None
                raise
        # With task_always_eager, a test's delay() stands in for a send, which atomic() allows.
        stand_in = bool(request.is_eager and self.app.conf.task_always_eager)
        leases, wait = guard.leases(args, kwargs), guard.spec.options.direct_wait
        job, possible = None, ""
        with suppress(Exception) if guard.spec.watched else nullcontext():
            job = guard.keyed_job(args, kwargs)
            possible = guard.possible_job(args, kwargs, request.headers or {})
        with guarded(guard.spec, leases, wait, job=job, possible_job=possible, stand_in=stand_in):
            return body()

    def update_state(
        self, task_id: Any = None, state: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        super().update_state(task_id, state, *args, **kwargs)
        # Noted here too, because not every backend can be asked afterwards.
        if (
            state == states.FAILURE
            and task_id in (None, self.request.id)
            and (hold := active.get())
        ):
            hold._stored_failure = results.STORED_FAILURE

    if VERSION < (5, 5):

        def push_request(self, *args: Any, **kwargs: Any) -> None:
            # As later versions do. Otherwise `Task.__call__` would hide the request from the body.
            super().push_request(*args, **{**vars(self.request), **kwargs})

    def _call_unguarded(self, args: Any, kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def _around_tracer(self, tracer: internals.Tracer, *call: Any) -> Any:
        incoming = IncomingMessage.of(self, call[-1])
        if incoming and is_spare(self, guard_of(self), incoming):
            return internals.ignored()
        outer = _arriving.set(incoming)
        try:
            return internals.shortened(tracer(*call))
        finally:
            _arriving.reset(outer)
            # After `task_postrun`, so that the revocation is the last that handlers hear of it.
            if incoming and incoming.dropped:
                revocation.revoke(self.app, self.name, incoming.message, incoming.dropped)


def is_guarded(task: object) -> bool:
    return isinstance(task, LeasedTask) and not is_watched(task)
