"""Everything that reaches past Celery's or kombu's documented interfaces.

Each assumption has a test.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

from billiard.einfo import ExceptionInfo
from celery import Celery, _state, states
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Ignore, Reject
from celery.worker import state as worker_state
from kombu.utils.imports import symbol_by_name
from kombu.utils.json import dumps

Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]
#: The headers that Celery itself gives a message.
CELERY_HEADERS = frozenset(
    {*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression", "redelivered"}
) - {"headers"}


def active_apps() -> list[Celery]:
    return list(_state._get_active_apps())  # type: ignore[attr-defined]


def registered_tasks(app: Celery) -> dict[str, Any]:
    """Unlike `app.tasks`, this does not finalize the app."""
    return app._tasks  # type: ignore[attr-defined,no-any-return]


def is_configured(app: Celery) -> bool:
    return bool(vars(app)["configured"])


def finalizes_itself(app: Celery) -> bool:
    """If not, reading `app.tasks` too early is an error."""
    return bool(vars(app)["autofinalize"])


def decorating_app(task_class: type) -> Celery | None:
    """The app whose `task` decorator is making this class, if one is."""
    return vars(task_class).get("app") if vars(task_class).get("_decorated") else None


class _Annotation(NamedTuple):
    callback: Callable[[Any], None]

    def annotate(self, task_class: Any) -> None:
        if task := registered_tasks(task_class.app).get(task_class.name):
            self.callback(task)


def on_new_task(app: Any, callback: Callable[[Any], None]) -> None:
    """Celery has no signal for a new task, but asks its app's annotations about each."""
    if _Annotation(callback) not in app.annotations:
        app.annotations = [_Annotation(callback), *app.annotations]


def on_every_finalize(callback: Callable[[Celery], None]) -> None:
    """For every app, present or future. This is how `shared_task` reaches them."""
    _state.connect_on_app_finalize(callback)


def revoked_ids() -> Collection[str]:
    """What this worker has been told to revoke."""
    return worker_state.revoked._data.keys()  # type: ignore[attr-defined,no-any-return]


def result_meta(backend: Any, result: object, state: str, request: Context) -> dict[str, Any]:
    """The record that a key-value backend would store."""
    return {**backend._get_result_meta(result, state, None, request), "task_id": request.id}


def headers_of(request: Context) -> dict[str, Any]:
    """The custom headers of a traced call, without what handlers have since set on its request."""
    # The tracer adds `called_directly` after the message's own fields.
    sent = takewhile(lambda field: field[0] != "called_directly", vars(request).items())
    own = {name: value for name, value in sent if name not in CELERY_HEADERS}
    nested = own.pop("headers", None)  # an eager call's, or Sentry's copy
    return own | nested if isinstance(nested, dict) else own


def crontab_fields(crontab: Any) -> list[str]:
    """As they were written, in cron's order."""
    names = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
    return [str(getattr(crontab, f"_orig_{name}")) for name in names]


def requeues(reject: Reject) -> bool:
    return bool(vars(reject)["requeue"])


def is_replacement(ignore: Ignore) -> bool:
    """Whether `Task.replace()` raised it."""
    return ignore.args == ("Replaced by new task",)


class WrapsTracer:
    """Lets a task class act before a worker sends `task_prerun`, and after `task_postrun`."""

    def _around_tracer(self, tracer: Tracer, *call: Any) -> Any:
        raise NotImplementedError

    @property
    def __trace__(self) -> Tracer | None:
        tracer = vars(self).get("_tracer")
        return tracer and (lambda *call: self._around_tracer(tracer, *call))

    @__trace__.setter
    def __trace__(self, tracer: Tracer | None) -> None:
        vars(self)["_tracer"] = tracer


def ignored(ignore: Ignore | None = None) -> Any:
    """What a tracer returns to have the message acknowledged and nothing else done."""
    if ignore is None or (type(ignore) is Ignore and not ignore.args):
        return _PLAINLY_IGNORED
    return _traced_as_ignored(ignore)


def _traced_as_ignored(ignore: Ignore) -> Any:
    try:
        raise ignore.with_traceback(None) from None
    except Ignore:
        info = trace.TraceInfo(states.IGNORED, ignore)
        return trace.trace_ok_t(ExceptionInfo(internal=True), info, 0.0, None)


#: Made once, since formatting a traceback costs a third as much as a deferral does.
_PLAINLY_IGNORED = _traced_as_ignored(Ignore())


def shortened(traced: Any) -> Any:
    """A tracer's return value, without the 30 KB that the traceback of an `Ignore` pickles to.

    A pool process sends more than 16 KB in two writes. Before Celery 5.7, a worker that begins a
    warm shutdown between them never exits, and a run that steps aside ends at just that time.
    """
    if not (traced.info and traced.info.state == states.IGNORED):
        return traced
    ignore = traced.info.retval
    short = ignored(ignore)
    # These keep Celery's copy of the traceback in a cycle, 250 KB that is collected only rarely.
    ignore.__traceback__ = ignore.__context__ = ignore.__cause__ = None
    return short


def intercept_discards(task: Any, take_over: Callable[[Any], bool]) -> None:
    """A worker discards a revoked message without a word if `take_over(message)` is true."""

    class Request(symbol_by_name(task.Request)):  # type: ignore[misc]
        def _announce_revoked(self, reason: str, terminated: bool, *args: Any) -> None:
            if terminated or not take_over(self.message):
                super()._announce_revoked(reason, terminated, *args)
                return
            worker_state.task_ready(self)
            self.acknowledge()
            self._already_revoked = True

    task.Request = Request


def let_overtake(worker: Any, overtakes: Callable[[Any], bool]) -> None:
    """Of the requests that wait for a prefork process, those that overtake go first, in order."""
    process = worker.process_task

    def process_in_turn(request: Any) -> None:
        process(request)
        waiting = getattr(worker.semaphore, "_waiting", None)  # of (callback, (request,), {})
        if waiting and waiting[-1][1] == (request,) and overtakes(request):
            latest = waiting.pop()
            ahead = takewhile(lambda entry: overtakes(*entry[1]), waiting)
            waiting.insert(len(list(ahead)), latest)

    worker.process_task = process_in_turn


def wait_for_token(consumer: Any, task: str) -> float:
    """How long the task's `rate_limit` will hold back a message that has just been received."""
    if consumer is None or consumer.disable_rate_limits:
        return 0
    bucket = consumer.task_buckets.get(task)
    return float(bucket.expected_time(len(bucket.contents) + 1)) if bucket else 0


def pair_queues(consumer: Any, added: Callable[[Any], Any], left: Callable[[str], str]) -> None:
    """With each queue, consume `added(queue)` if there is one. With each, cancel `left(name)`.

    Celery has no signal for `add_consumer` or `cancel_consumer`.
    """
    add, cancel = consumer.add_queue, consumer.cancel_by_queue

    def pair(queue: Any) -> Any:
        if other := added(queue):
            add(other)
        return queue

    def cancel_both(queue: Any) -> None:
        cancel(left(getattr(queue, "name", queue)))
        cancel(queue)

    consumer.add_queue, consumer.cancel_by_queue = lambda queue: pair(add(queue)), cancel_both
    for queue in consumer.queues:
        pair(queue)


@contextmanager
def redis_pushes_to(channel: Any, push: Callable[[str], None]) -> Iterator[None]:
    """What this Redis channel would push onto a queue's list is given to `push` instead."""
    channel._put = lambda _queue, message, **_: push(dumps(message))
    try:
        yield
    finally:
        del channel._put


def first_redis_list(channel: Any, queue: str) -> str:
    """The key of the queue's most urgent list, for EVAL, to which kombu adds no prefix."""
    return f"{channel.global_keyprefix or ''}{channel._q_for_pri(queue, channel.priority_steps[0])}"
