"""Real tasks, Celery's own tracer and the real database. The test is the worker's loop."""

import contextvars
import threading
import uuid
from contextlib import contextmanager
from dataclasses import replace

from celery import Celery, signals
from celery.worker.request import Request
from django.db import connection, connections
from kombu.serialization import prepare_accept_content

from maintenance import LeasedTask, current_hold
from maintenance.models import Deferral
from maintenance.runtime import heartbeat
from maintenance.status.current import read_status
from maintenance.store import dialects
from maintenance.store.sweeping import sweep_calls

#: Long enough that moving the clock on does not expire a holder that is meant to be alive.
LONG_TTL = 10**8


class Held:
    """A task that runs in its own thread until the test lets it end."""

    def __init__(self):
        self.started, self.may_end = threading.Event(), threading.Event()
        self.thread = self.error = self.result = self.hold = None

    def die(self):
        """Its process goes silent. Else a renewal, every few real seconds, would revive it."""
        heartbeat.let_go(self.hold._renewal)
        return self

    def end(self, error=None):
        self.error = error
        self.may_end.set()
        self.thread.join(30)
        assert not self.thread.is_alive()


class Stage:
    def __init__(self, monkeypatch, name=None, **conf):
        self._monkeypatch, self._held, self._offset = monkeypatch, {}, 0
        self._real_dialects = dict(dialects.DIALECTS)
        self.queue = f"queue-{uuid.uuid4().hex}"
        self.app = Celery(name or f"stage-{uuid.uuid4().hex}", set_as_current=False, fixups=[])
        self.app.conf.update(
            broker_url="memory://",
            result_backend="cache+memory://",
            task_default_queue=self.queue,
            timezone="UTC",
            **conf,
        )
        self.runs, self._inboxes = [], {}

    def close(self):
        for held in self._held.values():
            if held.thread:
                held.end()
        self.app.close()

    def task(self, name, body=None, **options):
        """A guarded task that notes its runs. With no body, `start` can keep it running."""

        def run(*args, **kwargs):
            self.runs.append(name)
            if body:
                return body(*args, **kwargs)
            held = self._held.get(self.app.tasks[name].request.id)
            return self._stay(held) if held else f"{name} done"

        if body:
            run.__wrapped__ = body
        options = {"base": LeasedTask, "lease": "heavy", "lease_ttl": LONG_TTL, **options}
        return self.app.task(run, name=name, shared=False, lazy=False, typing=False, **options)

    def call(self, task, *args, **options):
        """Send a call and let the worker receive it."""
        result = task.apply_async(args, options.pop("kwargs", None), **options)
        self.execute(self.messages(options.get("queue"))[-1:])
        return result

    def tick(self, task, *args, headers=None, **options):
        headers = {"periodic_task_name": f"{task.name} schedule", **(headers or {})}
        return self.call(task, *args, headers=headers, **options)

    def start(self, task, *args, **options):
        """Send a call, and return once its body runs."""
        held = self.expect(task, *args, **options)
        self.run_held(held, self.messages()[-1:])
        return held

    def expect(self, task, *args, **options):
        held = Held()
        held.result = task.apply_async(args, **options)
        self._held[held.result.id] = held
        return held

    def run_held(self, held, messages):
        def work():
            try:
                self.execute(messages)
            finally:
                held.started.set()
                connections.close_all()

        self._discard(messages)
        held.thread = threading.Thread(target=work)
        held.thread.start()
        assert held.started.wait(30)
        assert held.hold, "It did not get its lease."

    def messages(self, queue=None):
        """What the broker holds. Nothing leaves this list but by `execute`, `work` or `lose`."""
        inbox = self._inboxes.setdefault(queue or self.queue, [])
        with self.app.connection_for_read() as broker:
            channel = broker.default_channel
            while message := channel.basic_get(queue or self.queue, no_ack=True):
                message.accept = prepare_accept_content(self.app.conf.accept_content)
                inbox.append(message)
        return list(inbox)

    def lose(self, queue=None):
        lost = self.messages(queue)
        self._discard(lost)
        return lost

    def execute(self, messages):
        self._discard(messages)
        for message in messages:
            request = Request(message, app=self.app, hostname="worker@test")
            signals.task_received.send(sender=None, request=request)
            # A worker's message never arrives under the test's own hold.
            contextvars.Context().run(request.execute)

    def work(self, queue=None):
        """Receive messages until there are none."""
        for _ in range(1000):
            if not (waiting := self.messages(queue)):
                return
            self.execute(waiting[:1])
        raise AssertionError("The messages do not come to an end.")

    def pass_time(self, seconds, sweep=True):
        """Move the database's clock on."""
        self._offset += seconds
        for vendor, dialect in self._real_dialects.items():
            moved = replace(dialect, clock=f"({dialect.clock} + {self._offset})")
            self._monkeypatch.setitem(dialects.DIALECTS, vendor, moved)
        if sweep:
            sweep_calls()

    def _discard(self, messages):
        for inbox in self._inboxes.values():
            inbox[:] = [message for message in inbox if message not in messages]

    @staticmethod
    def _stay(held):
        held.hold = current_hold()
        held.started.set()
        assert held.may_end.wait(120)
        if held.error:
            raise held.error
        return "held"


def streak(task_name):
    return Deferral.objects.filter(task_name=task_name).first()


def state(task_name):
    return read_status().task(task_name).state


@contextmanager
def table_away(table):
    """With a new cursor each time, since a failed status closes the connection."""
    connection.cursor().execute(f"ALTER TABLE {table} RENAME TO away")
    try:
        yield
    finally:
        connection.cursor().execute(f"ALTER TABLE away RENAME TO {table}")
