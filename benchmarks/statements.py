"""Counts the SQL statements of a process: the ORM's, and the store's, which bypass the ORM."""

from contextlib import contextmanager
from unittest import mock

from django.db.backends.utils import CursorWrapper


@contextmanager
def watching(on_statement):
    """Call `on_statement` once for each, from any thread. BEGIN, SET and COMMIT are included."""
    from maintenance.store.session import Session

    execute, flush = CursorWrapper.execute, Session.flush

    def counted_execute(cursor, *args, **kwargs):
        on_statement()
        return execute(cursor, *args, **kwargs)

    def counted_flush(session, *args, **kwargs):
        for _ in session._queued:
            on_statement()
        return flush(session, *args, **kwargs)

    with (
        mock.patch.object(CursorWrapper, "execute", counted_execute),
        mock.patch.object(Session, "flush", counted_flush),
    ):
        yield


class Tally:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
