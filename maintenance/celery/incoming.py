"""A message that has reached a worker: which call it is, and how its sender published it."""

import secrets
from copy import deepcopy
from datetime import UTC
from typing import Any

from celery.utils.time import maybe_iso8601

from maintenance.rules.arrivals import MESSAGE_KEY_LENGTH, Delivery
from maintenance.rules.digests import digest
from maintenance.rules.limits import PARKED_CALL_BYTES, LimitError, storable
from maintenance.store.transactions import StoredMessage

from . import companions, messages, routing
from .messages import BOUNCE_HEADER, DEATH_HEADERS, OUR_HEADERS, WAKE_HEADER, Message

TICK_HEADER = "celery_beat_task"
SCHEDULE_HEADER = "periodic_task_name"
#: An operator sent it from beat's admin, so it belongs to a schedule but is no tick.
BY_HAND_HEADER = "maintenance_by_hand"
#: What brokers and their clients add for one delivery.
_DELIVERY_HEADERS = ("redelivered", "x-delivery-count", "x-acquired-count")
_DELIVERY_PROPERTIES = (
    *("application_headers", "body_encoding", "content_encoding", "content_type"),
    *("delivery_info", "delivery_tag"),
)


class _Properties(dict[str, Any]):
    """Carries the raw message from the consumer to the pool, where no other code sees it."""

    raw: tuple[bytes | str, str, str | None, dict[str, Any], str]
    accompanied: tuple[str, ...]


def pass_on_message(request: Any) -> None:
    """Called in the consumer, with its `celery.worker.request.Request`."""
    message, eventer = request.message, request.eventer
    announced = eventer and eventer.enabled and "task" in (eventer.groups or ["task"])
    properties = _Properties(request.request_dict["properties"])
    properties.raw = (
        *(message.body, message.content_type, message.content_encoding, message.headers),
        request.hostname if announced and request.task.send_events else "",
    )
    properties.accompanied = tuple(companions.accompanied.get(request.task.app, ()))
    request.request_dict["properties"] = properties


def hide_companion(request: Any) -> None:
    """Also for a task that is no longer guarded, whose retry would be sent to the companion."""
    route = request.delivery_info
    if (route.get("routing_key") or "").endswith(companions.SUFFIX):
        original = messages.original_in(request.message.headers or {})
        route.update(zip(("exchange", "routing_key"), original.get("route", ()), strict=False))


def is_from_beat(headers: dict[str, Any]) -> bool:
    return TICK_HEADER in headers or SCHEDULE_HEADER in headers


def woken_call(message: Any) -> str:
    """The id of the call that a kombu message is the wake of, if it is one."""
    return str((message.headers or {}).get(WAKE_HEADER, "")).partition("@")[0]


class IncomingMessage:
    """Takes our own marks off the request, so that the task sees what its sender published."""

    @classmethod
    def of(cls, task: Any, request: dict[str, Any]) -> "IncomingMessage | None":
        return cls(task, request) if isinstance(request.get("properties"), _Properties) else None

    def __init__(self, task: Any, request: dict[str, Any]) -> None:
        self._task, self.request = task, request
        body, content_type, encoding, received, announced_by = request["properties"].raw
        encoding = encoding or "utf-8"  # as kombu reads a message that names none
        self._accompanied = request["properties"].accompanied
        headers = {k: v for k, v in received.items() if k not in OUR_HEADERS}
        properties = request["properties"] = dict(request["properties"])
        self._message_id = properties.get("message_id")
        if messages.cursor_key_in(self._message_id) is not None:
            del properties["message_id"]
        self._stamp, self._bounce = received.get(WAKE_HEADER), received.get(BOUNCE_HEADER)
        self._rejections = sum(
            death["count"]
            for death in received.get("x-death") or ()
            if death["reason"] == "rejected"
        )
        if self._stamp or self._bounce:
            self._restore(headers, messages.original_in(received))
        route = request["delivery_info"]
        self.redelivered = bool(route.get("redelivered"))
        self.message = Message(
            body.encode(encoding) if isinstance(body, str) else bytes(body),
            content_type,
            encoding,
            # Copies, because the body may change what it is given before it steps aside.
            headers=_copied(headers, without=_DELIVERY_HEADERS),
            properties=_copied(properties, without=_DELIVERY_PROPERTIES),
            exchange=route.get("exchange") or "",
            routing_key=route.get("routing_key") or "",
            announced_by=announced_by,
        )
        self.bounces = 0
        self.call_id, self.delivery = self._identify()
        #: Set if the call is not needed: why not.
        self.dropped: str | None = None

    def _restore(self, headers: dict[str, Any], original: dict[str, Any]) -> None:
        request, sent, in_body = self.request, original.get("headers", {}), original.get("body", {})
        if self._rejections:  # it has been dead-lettered since, and keeps that route and history
            sent["x-death"] = _added_up(headers["x-death"], sent.get("x-death", []))
        else:
            for name in DEATH_HEADERS:  # from the delay of a bounce
                headers.pop(name, None)
                request.pop(name, None)
            if route := original.get("route"):
                exchange, routing_key = route
                request["delivery_info"] = {
                    **request["delivery_info"], "exchange": exchange, "routing_key": routing_key,
                }  # fmt: skip
            request["properties"].update(original.get("properties", {}))
        headers.update(sent)
        request.update(sent | in_body)
        for name in in_body:
            del headers[name]
        for name in OUR_HEADERS:
            request.pop(name, None)
        if "application_headers" in request["properties"]:
            request["properties"]["application_headers"] = dict(headers)

    def _identify(self) -> tuple[str, Delivery]:
        """A task id will not do: senders reuse them, and retries keep theirs."""
        call_id, _, woken_at = (self._stamp or "").partition("@")
        key, distinct = digest(self._stamp), False
        if not call_id:
            call_id, key, distinct = self._identify_original()
        if self._bounce:
            count, key, *identity = self._bounce.split("@")
            self.bounces = int(count)
            if identity:
                call_id, distinct = identity[0], bool(identity[1])
        if self._rejections:  # dead-lettered after a run, and so a call of its own
            key, distinct = digest(key, self._rejections), True
        # Not every broker flags a redelivery, so with acks_late any message may be one.
        again = bool(self.redelivered or self._bounce or self._task.acks_late)
        sent_at = float(woken_at) if woken_at else None
        resent = bool(self._stamp or self._bounce)
        return call_id, Delivery(key[:MESSAGE_KEY_LENGTH], sent_at, distinct, again, resent)

    def _identify_original(self) -> tuple[str, str, bool]:
        request, name = self.request, self._task.name
        cursor_key = messages.cursor_key_in(self._message_id)
        tag = request["properties"].get("delivery_tag")
        ours = cursor_key is not None
        if ours or tag:
            # Transports such as Redis give each message a tag, which a redelivery keeps.
            identity = key = digest(name, self._message_id if ours else tag)
        else:
            identity = digest(name, request["id"], request.get("retries"), self.message.body)
            key = secrets.token_hex(16)
        if not ours and request.get("retries"):
            cursor_key = digest(name, str(request["id"]), request.get("replaced_task_nesting") or 0)
        call_id = f"{cursor_key}:{identity[:15]}" if cursor_key else f"{identity}:0"
        # With nothing to tell equal messages apart, RabbitMQ's flag has to: it marks every copy.
        return call_id, key, not (ours or tag or self.redelivered)

    @property
    def may_be_copy(self) -> bool:
        return bool(self._stamp or self._bounce or self.redelivered)

    @property
    def from_beat(self) -> bool:
        return is_from_beat(self.message.headers)

    @property
    def is_tick(self) -> bool:
        """A retry is none, even one that is not counted, which names the cursor of its call."""
        continues = not self.call_id.endswith(":0")
        by_hand = BY_HAND_HEADER in self.message.headers
        return self.from_beat and not (self.request.get("retries") or continues or by_hand)

    @property
    def schedule(self) -> str:
        return storable(self.message.headers.get(SCHEDULE_HEADER, "")) if self.is_tick else ""

    @property
    def queue(self) -> str:
        message = self.message
        return storable(routing.queue_name(self._task.app, message.exchange, message.routing_key))

    @property
    def priority(self) -> int:
        """Lowest first. Redis counts that way too, and RabbitMQ the other."""
        given = self.message.properties.get("priority")
        if not (given and isinstance(given, int)):
            return 0
        number = max(0, min(given, 255))
        return number if routing.driver_of(self._task.app) == "redis" else -number

    @property
    def expires_at(self) -> float | None:
        moment = maybe_iso8601(self.request.get("expires"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else None

    def stored(self) -> StoredMessage:
        queue = self.queue if self.queue in self._accompanied else ""
        if queue and not companions.suits(self._task, routing.driver_of(self._task.app)):
            queue = ""
        stored = self.message._replace(accompanied=queue).stored()
        if (size := len(stored.body) + len(stored.metadata)) > PARKED_CALL_BYTES:
            raise LimitError(
                f"{self._task.name} cannot be deferred: the call has {size:,} bytes, "
                "and the limit is 1 MB per parked call."
            )
        return stored

    def bounce(self, delay: float) -> None:
        """Put the call back on the broker as it came, without spending a retry."""
        key, distinct = self.delivery.key, self.delivery.distinct
        stamps = {BOUNCE_HEADER: f"{self.bounces + 1}@{key}@{self.call_id}@{distinct or ''}"}
        if self._stamp:
            stamps[WAKE_HEADER] = self._stamp
        messages.send_again(self._task.app, self.message, stamps, delay)


def _added_up(latest: list[Any], earlier: list[Any]) -> list[Any]:
    """One `x-death`, as if the message had never left RabbitMQ. Tasks count attempts by it."""
    deaths = {(death["queue"], death["reason"]): dict(death) for death in latest}
    for death in earlier:
        same = deaths.setdefault((death["queue"], death["reason"]), {**death, "count": 0})
        same["count"] += death["count"]
    return list(deaths.values())


def _copied(values: dict[str, Any], without: tuple[str, ...]) -> dict[str, Any]:
    return {
        name: deepcopy(value) if value and isinstance(value, dict | list) else value
        for name, value in values.items()
        if name not in without
    }
