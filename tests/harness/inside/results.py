import os
import uuid
from pathlib import Path

from celery.backends.filesystem import FilesystemBackend


class AtomicFiles(FilesystemBackend):
    """Celery's file backend, except that a reader never sees half a result."""

    def set(self, key, value):
        draft = f"draft-{uuid.uuid4()}".encode()
        super().set(draft, value)
        Path(os.fsdecode(self._filename(draft))).replace(os.fsdecode(self._filename(key)))
