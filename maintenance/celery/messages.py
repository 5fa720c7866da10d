"""A call's arguments and options, serialized as its message was, and sent again from that."""

from typing import Any, NamedTuple

from celery import Celery
from kombu import serialization

from maintenance.store.transactions import StoredMessage

#: "<call id>@<time sent>". The id tells a wake from a retry that has copied its headers.
WAKE_HEADER = "maintenance_wake"
#: A wake's `expires`. Celery would blacklist the id of a late wake, and by the worker's clock.
EXPIRES_HEADER = "maintenance_expires"
#: "<count>@<lineage>": how often it went back to the broker because the database was away.
BOUNCES_HEADER = "maintenance_bounces"


class Contents(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]


def pack(value: object, serializer: str) -> StoredMessage:
    content_type, encoding, body = serialization.dumps(value, serializer)
    data = body.encode(encoding) if isinstance(body, str) else body
    return StoredMessage(serializer, content_type, encoding, data)


def unpack(parcel: StoredMessage, app: Celery) -> Any:
    """Decodes only what the app would accept from its broker."""
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    return serialization.loads(
        parcel.body, parcel.content_type, parcel.content_encoding, accept=accept
    )


def send(app: Celery, task: str, contents: Contents, serializer: str, **options: Any) -> None:
    # Not apply_async: a project's base class may take that for a new call, as celery-once does.
    options = {**contents.options, **options}
    # Without a parent, Celery would name the task that happens to be sending this.
    options["headers"] = {**options["headers"], "parent_id": options.get("parent_id")}
    app.send_task(
        task,
        contents.args,
        contents.kwargs,
        **options,
        serializer=serializer,
        add_to_parent=False,
        retry=False,
    )


def wake(app: Celery, task: str, contents: Contents, serializer: str, stamp: str) -> None:
    headers = {**(contents.options.get("headers") or {}), WAKE_HEADER: stamp}
    if expires := contents.options.get("expires"):
        headers[EXPIRES_HEADER] = expires
    send(app, task, contents, serializer, headers=headers, expires=None)
