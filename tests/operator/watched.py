"""Tools for the tests of alerts, metrics and schedules."""

import json
import threading
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from maintenance.store import database
from maintenance.store.session import Session

SECRET = "s3cr3t-hook-token"


def now():
    return database.main.run(Session.now)


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def go_to(stage, text):
    stage.pass_time(moment(text) - now())


class Hook(ThreadingHTTPServer):
    """A service for Apprise's `json://` on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://user:{SECRET}@127.0.0.1:{self.server_port}/{SECRET}?rto=300"
        self.status, self.attempts, self.received = 200, 0, []
        self.may_answer = threading.Event()
        self.may_answer.set()

    @property
    def titles(self):
        return [message["title"] for message in self.received]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.attempts += 1
        self.server.may_answer.wait()
        status = self.server.status
        if status == 200:
            self.server.received.append(message)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def serving_hook():
    with Hook() as hook:
        threading.Thread(target=hook.serve_forever, args=[0.02]).start()
        try:
            yield hook
        finally:
            hook.may_answer.set()
            hook.shutdown()
