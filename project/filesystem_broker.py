"""A Celery broker that needs no server, for the demo and the tests.

kombu's filesystem transport creates a file before it fills it, so a reader can find it empty and
lose the message. This one closes those gaps. It still has no redelivery and no priorities.
"""

import fcntl
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps, loads


def celery_settings(folder: Path) -> dict[str, Any]:
    """Return the Django settings that make Celery keep its messages in `folder`."""
    return {
        "CELERY_BROKER_URL": "filesystem://",
        "CELERY_BROKER_TRANSPORT": f"{__name__}:Transport",
        "CELERY_BROKER_TRANSPORT_OPTIONS": {
            "control_folder": str(folder / "exchanges"),
            "data_folder_in": str(folder / "messages"),
            "data_folder_out": str(folder / "messages"),
            "polling_interval": 0.05,
        },
        # On a polling transport, a worker that reaches its prefetch limit stalls for two seconds.
        "CELERY_WORKER_PREFETCH_MULTIPLIER": 0,
    }


class Channel(filesystem.Channel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.messages = Path(self.data_folder_in)
        self.messages.mkdir(parents=True, exist_ok=True)

    def _put(self, queue: str, payload: Any, **kwargs: Any) -> None:  # type: ignore[override]
        draft = self.messages / f"{time.monotonic_ns():020}_{uuid.uuid4()}"
        draft.write_text(dumps(payload))
        draft.rename(f"{draft}.{queue}.msg")

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in sorted(self.messages.iterdir()):
            if path.name.partition(".")[2] != f"{queue}.msg":
                continue
            try:
                content = path.read_text()
                path.unlink()  # Several consumers may read it; only one can remove it.
            except FileNotFoundError:
                continue
            return loads(content)
        raise Empty

    def get_table(self, exchange: str) -> Any:
        with self._exchanges_locked():
            return super().get_table(exchange)

    def _queue_bind(self, *args: Any) -> None:
        with self._exchanges_locked():
            super()._queue_bind(*args)

    @contextmanager
    def _exchanges_locked(self) -> Iterator[None]:
        with (self.messages.parent / "exchanges.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # Closing is not enough: a process forked meanwhile shares the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)


class Transport(filesystem.Transport):
    Channel = Channel
