"""Run the functions that arrive on a socket, and send back what they return or raise."""

import contextlib
import pickle
import sys
import traceback
from multiprocessing.connection import Connection

import django
from django.db import connections


def serve(connection):
    with contextlib.suppress(EOFError):
        while True:
            request = connection.recv_bytes()
            try:
                function, args, kwargs = pickle.loads(request)
                reply = pickle.dumps((function(*args, **kwargs), None))
            except BaseException:
                reply = pickle.dumps((None, traceback.format_exc()))
            # The test may restart the database, or count its connections, before the next call.
            connections.close_all()
            connection.send_bytes(reply)


if __name__ == "__main__":
    django.setup()
    from tests.harness.inside.celery import app

    app.loader.init_worker()
    serve(Connection(int(sys.argv[1])))
