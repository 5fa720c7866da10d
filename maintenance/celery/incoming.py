"""Reads a worker's request: which call it is, and what it would take to send it again."""

import re
import secrets
from datetime import UTC
from typing import Any

from celery import Task
from celery.app.task import Context
from celery.utils.time import maybe_iso8601
from kombu.serialization import registry as serializers  # type: ignore[attr-defined]

from maintenance.rules.arrivals import LINEAGE_LENGTH
from maintenance.rules.limits import PARKED_CALL_BYTES, LimitError, storable
from maintenance.rules.records import digest
from maintenance.store.transactions import StoredMessage

from . import messages, results
from .messages import BOUNCES_HEADER, EXPIRES_HEADER, WAKE_HEADER, Contents

TICK_HEADER = "celery_beat_task"
SCHEDULE_HEADER = "periodic_task_name"
#: Where the consumer leaves what a pool process is not otherwise told about a message.
_RECEIPT = "maintenance_receipt"

_NOT_CUSTOM = frozenset(
    {*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression", "redelivered"}
) - {"headers"}
_BROKER_HEADER = re.compile(r"x-(death|first-death|last-death|delivery-count|acquired-count)")
_TRACING_HEADER = re.compile(
    r"(traceparent|tracestate|baggage|b3|newrelic|uber-trace-id|elasticapm)$"
    r"|sentry-|x-datadog-|x-b3-|x-instana-|ot-|elastic-apm-|x-amzn-trace-id|x-cloud-trace-context"
    r"|(x-)?(correlation|request)[-_]id$|__django_structlog__",
    re.IGNORECASE,
)


def leave_receipt(request: Any) -> None:
    """Called in the consumer, with its `celery.worker.request.Request`."""
    message = request.message
    names = [name for name in message.headers or () if name not in _NOT_CUSTOM]
    properties = request.request_dict["properties"]
    request.request_dict["properties"] = {**properties, _RECEIPT: (message.content_type, names)}


def call_id(task: str, task_id: object, retries: int, nesting: int) -> str:
    # Task.replace() passes its id on, with a higher nesting count.
    return f"{digest(task, str(task_id), nesting)}:{int(retries)}"


class IncomingMessage:
    def __init__(self, task: "Task[..., Any]", args: Any, kwargs: Any) -> None:
        self._task = task
        self.request: Any = task.request
        request, values = self.request, vars(task.request)
        content_type, names = (request.properties or {}).get(_RECEIPT) or (None, None)
        self.serializer = serializers.type_to_name.get(content_type, task.serializer)
        self.call_id = call_id(
            task.name, request.id, request.retries or 0, request.replaced_task_nesting or 0
        )
        self.ignore_result = bool(
            task.ignore_result if values.get("ignore_result") is None else request.ignore_result
        )
        self.keeps_result = results.is_kept(task.backend, ignore_result=self.ignore_result)

        # `request.headers` will not do: a header named "headers", as Sentry sends, hides the rest.
        sent = dict(request.headers or {}) if names is None else {n: values[n] for n in names}
        self.headers = {k: v for k, v in sent.items() if not _BROKER_HEADER.match(k)}
        self._stamp, expires, bounces = map(
            self._take, (WAKE_HEADER, EXPIRES_HEADER, BOUNCES_HEADER)
        )
        woken_call, _, woken_at = str(self._stamp).partition("@")
        self.woken_at = float(woken_at) if woken_call == self.call_id else None
        count, _, lineage = str(bounces or 0).partition("@")
        self.bounces = int(count)
        self.lineage = lineage or secrets.token_hex(LINEAGE_LENGTH // 2)
        request.expires = expires or request.expires

        # Serialized now, because the body may change its arguments before it steps aside.
        self._arguments = messages.pack((args, dict(sorted(kwargs.items()))), self.serializer)
        self._keyword_order = list(kwargs)

    @property
    def from_beat(self) -> bool:
        return TICK_HEADER in self.headers or SCHEDULE_HEADER in self.headers

    @property
    def is_tick(self) -> bool:
        return self.from_beat and not self.request.retries

    @property
    def schedule(self) -> str:
        return storable(self.headers.get(SCHEDULE_HEADER, "")) if self.is_tick else ""

    @property
    def queue(self) -> str:
        delivery = self.request.delivery_info or {}
        return storable("/".join(filter(None, map(delivery.get, ("exchange", "routing_key")))))

    @property
    def expires_at(self) -> float | None:
        moment = maybe_iso8601(self.request.expires)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else None

    @property
    def in_canvas(self) -> bool:
        request = self.request
        return bool(request.chain or request.chord or request.callbacks or request.group)

    @property
    def redelivered(self) -> bool:
        return bool((self.request.delivery_info or {}).get("redelivered"))

    def twin(self) -> str:
        nested = self.headers.get("headers")
        headers = {**self.headers, **(nested if isinstance(nested, dict) else {})}
        telling = sorted(
            (name, repr(value))
            for name, value in headers.items()
            if name != "headers" and not _TRACING_HEADER.match(name)
        )
        series = digest(self._task.name, self._task.app.main, telling)[:16]
        return series + digest(self.queue, self._arguments)[:16]

    def parcel(self) -> StoredMessage:
        size = len(self._arguments.body)
        if size <= PARKED_CALL_BYTES:
            parcel = messages.pack(tuple(self._contents()), self.serializer)
            if (size := len(parcel.body)) <= PARKED_CALL_BYTES:
                return parcel
        raise LimitError(
            f"{self._task.name} cannot be deferred: the call has {size:,} bytes, "
            "and the limit is 1 MB per parked call."
        )

    def bounce(self, countdown: float) -> None:
        """Put the call back on the broker as it came, without spending a retry."""
        contents = self._contents()
        contents.options["headers"][BOUNCES_HEADER] = f"{self.bounces + 1}@{self.lineage}"
        contents.options["countdown"] = countdown
        route = (self._task.app, self._task.name, contents, self.serializer)
        if self.woken_at is None:
            messages.send(*route)
        else:
            messages.wake(*route, self._stamp)

    def _contents(self) -> Contents:
        request = self.request
        args, kwargs = messages.unpack(self._arguments, self._task.app)
        options = dict(self._task.signature_from_request(request).options)
        options.pop("redelivered", None)
        options.update(
            headers=dict(self.headers),
            ignore_result=self.ignore_result,
            # The sender may have set these to keep secrets out of the worker's log.
            argsrepr=request.get("argsrepr"),
            kwargsrepr=request.get("kwargsrepr"),
        )
        return Contents(list(args), {name: kwargs[name] for name in self._keyword_order}, options)

    def _take(self, name: str) -> Any:
        """Remove one of our headers, so that the body sees the request as it was first sent."""
        vars(self.request).pop(name, None)
        (self.request.headers or {}).pop(name, None)
        return self.headers.pop(name, None)
