"""A message as its sender published it: stored while its call is parked, then sent again."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from celery import Celery
from kombu import serialization
from kombu.exceptions import OperationalError
from kombu.utils import json

from maintenance.store.transactions import StoredMessage

from . import companions, routing
from .internals import CELERY_HEADERS

#: "<call id>@<time sent>".
WAKE_HEADER = "maintenance_wake"
#: "<count>@<delivery key>@<call id>@<distinct>": it went back because the database was away.
BOUNCE_HEADER = "maintenance_bounces"
#: JSON: what was left out or changed so that a message could be sent again.
ORIGINAL_HEADER = "maintenance_original"
#: Where a wake that release 0.1 sent has its `expires`.
EXPIRES_HEADER = "maintenance_expires"
OUR_HEADERS = (WAKE_HEADER, BOUNCE_HEADER, ORIGINAL_HEADER, EXPIRES_HEADER)
#: RabbitMQ's record of the queues that a message has expired in or been rejected from.
DEATH_HEADERS = (
    "x-death",
    *(f"x-{n}-death-{x}" for n in ("first", "last") for x in ("exchange", "queue", "reason")),
)
_ID_PREFIX = "maintenance:"

#: With these, RabbitMQ would delay, refuse or copy the message a second time.
BROKER_HEADERS = ("x-delay", "x-deduplication-header", "CC", "BCC")
# A broker or worker has acted on these already, and must not do so again. With `expires`, Celery
# would also blacklist the id of a late wake, and by the worker's clock.
_ONE_TRIP_HEADERS = ("eta", "expires", *BROKER_HEADERS, *DEATH_HEADERS)
_ONE_TRIP_PROPERTIES = ("expiration", "user_id", "MessageDeduplicationId", "DelaySeconds")


class Message(NamedTuple):
    body: bytes  # serialized, but not compressed
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str
    #: The worker that received it, if that one told monitors such as Flower.
    announced_by: str = ""
    #: Its queue, if that worker consumed the queue's companion too. It is then sent there.
    accompanied: str = ""

    def stored(self) -> StoredMessage:
        metadata = {name: getattr(self, name) for name in self._fields[3:]}
        text = json.dumps(metadata, separators=(",", ":"))
        return StoredMessage(self.content_type, self.content_encoding, self.body, text)

    @classmethod
    def of(cls, stored: StoredMessage) -> "Message":
        metadata = json.loads(stored.metadata)
        known = {name: metadata[name] for name in cls._fields[3:] if name in metadata}
        return cls(stored.body, stored.content_type, stored.content_encoding, **known)


def custom_headers(headers: dict[str, Any]) -> dict[str, Any]:
    # `request.headers` will not do: a header named "headers", as Sentry sends, hides the rest.
    return {name: value for name, value in headers.items() if name not in CELERY_HEADERS}


def custom_headers_in(metadata: str) -> dict[str, Any]:
    return custom_headers(json.loads(metadata)["headers"])


def decoded(app: Celery, message: Message | StoredMessage) -> Any:
    """Decodes only what the app would accept from its broker."""
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    return serialization.loads(
        message.body, message.content_type, message.content_encoding, accept=accept
    )


def payload_of(app: Celery, message: Message) -> dict[str, Any]:
    """The fields of a request that travel in the body."""
    payload = decoded(app, message)
    if isinstance(payload, dict):  # Celery's protocol 1
        return payload
    args, kwargs, canvas = payload
    return {"args": args, "kwargs": kwargs, **(canvas or {})}


def new_message_id(cursor_key: str = "", unique: str = "") -> str:
    """Tells a message from any other with the same task id. A retry's names its call's cursor."""
    return f"{_ID_PREFIX}{cursor_key}:{unique or secrets.token_hex(16)}"


def cursor_key_in(message_id: object) -> str | None:
    """Empty for a fresh call, and None if the id is not one of ours."""
    if isinstance(message_id, str) and message_id.startswith(_ID_PREFIX):
        return message_id.split(":")[1]
    return None


def send_again(app: Celery, message: Message, stamps: dict[str, str], delay: float = 0) -> None:
    """As a wake or a bounce. The receiving worker puts back whatever is changed here."""
    headers, properties = dict(message.headers), dict(message.properties)
    original: dict[str, Any] = {
        "headers": {
            name: headers.pop(name) for name in _ONE_TRIP_HEADERS if headers.get(name) is not None
        },
        "properties": {k: properties.pop(k) for k in _ONE_TRIP_PROPERTIES if k in properties},
        "route": [message.exchange, message.routing_key],
    }
    if "task" not in headers:  # Celery's protocol 1 has these in the body, which a header overrides
        payload = payload_of(app, message)
        original["body"] = {name: payload.get(name) for name in ("eta", "expires")}
        headers |= dict.fromkeys(original["body"])
    exchange, routing_key = message.exchange, message.routing_key
    if delay and (route := routing.delayed(app, exchange, routing_key, delay)):
        exchange, routing_key = route
    elif delay:
        original["headers"].setdefault("eta", None)
        headers["eta"] = (datetime.now(UTC) + timedelta(seconds=delay)).isoformat()
    headers |= {**stamps, ORIGINAL_HEADER: json.dumps(original)}
    again = message._replace(
        headers=headers, properties=properties, exchange=exchange, routing_key=routing_key
    )
    with app.producer_or_acquire() as producer:
        try:
            (_publish_to_companion if message.accompanied else publish)(app, producer, again)
        except producer.connection.connection_errors as error:
            # kombu does this only while it connects. On an open channel each client has its own.
            raise OperationalError(str(error)) from error


def _publish_to_companion(app: Celery, producer: Any, message: Message) -> None:
    driver = routing.driver_of(app)
    if driver == "redis":
        with companions.diverted(producer.channel, message.accompanied):
            publish(app, producer, message)
        return
    if driver == "amqp":
        # It is not declared here, so that RabbitMQ drops the wake once no worker is left.
        companion = companions.name_for(message.accompanied)
        message = message._replace(exchange="", routing_key=companion)
    publish(app, producer, message)


def original_in(headers: dict[str, Any]) -> Any:
    """What was changed so that the message with these headers could be sent again."""
    if expires := headers.get(EXPIRES_HEADER):
        return {"headers": {"expires": expires}}
    return json.loads(headers.get(ORIGINAL_HEADER) or "{}")


def publish(app: Celery, producer: Any, message: Message) -> None:
    """Straight to the broker, so that no router, publish signal or task class runs again."""
    properties = dict(message.properties)
    expiration = properties.pop("expiration", None)
    producer.publish(
        message.body,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        compression=message.headers.get("compression"),
        headers=dict(message.headers),
        exchange=message.exchange,
        routing_key=message.routing_key,
        declare=routing.queues_of(app, message.exchange, message.routing_key),
        expiration=expiration and int(expiration) / 1000,
        **properties,
    )
