"""Kills or freezes a pool process at a chosen step of its dealings with the outside.

The steps are seen in the database driver, the broker client and the result backend. So they are
all of them, however the code under test is arranged.
"""

import functools
import json
import os
import signal
import threading

import psycopg
from celery import signals
from celery.backends.base import Backend
from django.utils.encoding import force_str
from kombu import Producer

from tests.harness.inside import arriving_message, record, site_directory

_local = threading.local()
#: These change nothing, and whether a call meets them depends on the age of its process.
_SESSION_SETUP = ("PREPARE ", "SET ", "SELECT pg_backend_pid")


def lay(site, call_id, *, phase, step, action=signal.SIGKILL):
    """`phase` is "arrival", "wake" or "release". `step` is a number, a step's name, or None."""
    wire = {"phase": phase, "step": step, "action": action}
    (site.directory / f"tripwire-{call_id}").write_text(json.dumps(wire))


def install():
    """Called inside a worker."""
    _watch(psycopg.Cursor, "execute", "query")
    _watch(Producer, "publish", "publish")
    _watch(Backend, "store_result", "result")
    _watch(Backend, "_encode", "encoding")  # Between a backend's last look and its write.
    signals.task_prerun.connect(_on_arrival)
    signals.task_postrun.connect(_on_departure)


def enter_phase(phase):
    _local.phase, _local.steps = phase, 0


def _on_arrival(task_id, **_):
    _local.path = site_directory() / f"tripwire-{task_id}"
    message = arriving_message()
    enter_phase("wake" if message and message.delivery.woken_at else "arrival")


def _on_departure(**_):
    enter_phase(None)


def _watch(owner, method, what):
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(self, *args, **kwargs):
        if what == "query" and force_str(args[0]).startswith(_SESSION_SETUP):
            return original(self, *args, **kwargs)
        _step(f"before {what}")
        was_open = _in_transaction(self)
        value = original(self, *args, **kwargs)
        if _in_transaction(self):
            _step("inside transaction")
        else:
            committed = was_open and force_str(args[0]).endswith("COMMIT")
            _step("after commit" if committed else f"after {what}")
        return value

    setattr(owner, method, watched)


def _in_transaction(actor):
    is_cursor = isinstance(actor, psycopg.Cursor)
    return is_cursor and actor.connection.info.transaction_status.name == "INTRANS"


def _step(name):
    if not (getattr(_local, "phase", None) and _local.path.exists()):
        return
    wire = json.loads(_local.path.read_text())
    if wire["phase"] == _local.phase:
        record("step", name=name)
        if wire["step"] in (_local.steps, name):
            _local.path.unlink()
            record("tripped", name=name)
            os.kill(os.getpid(), wire["action"])
        _local.steps += 1
