import atexit
import contextlib
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import unittest
from importlib.util import find_spec
from pathlib import Path

from celery import signature, states

from tests.harness import environment
from tests.harness.brokers import new_broker
from tests.harness.databases import new_database
from tests.harness.inside import actions
from tests.harness.process import Process
from tests.harness.shell import Shell
from tests.harness.waiting import TIMEOUT, wait_until
from tests.harness.witness import Witness

CELERY = ["-m", "celery", "--app", "tests.harness.inside.celery"]
DATABASE_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"


class Site:
    """A Django site with a database and queues of its own. Leaving `with` removes all of it.

    `tasks` is the dotted name of a task module. `settings` are Django settings, with Celery's
    prefixed `CELERY_`. `database_options` are merged into `DATABASES["default"]`.
    """

    def __init__(
        self,
        tasks=None,
        *,
        settings=None,
        database_url=environment.DATABASE_URL,
        database_options=None,
        broker_url=environment.BROKER_URL,
        migrate=True,
    ):
        self.processes = []
        self._numbers = itertools.count(1)
        self._shell = None
        with contextlib.ExitStack() as cleanup:
            self.directory = Path(tempfile.mkdtemp(prefix="maintenance-site-"))
            cleanup.callback(shutil.rmtree, self.directory)
            (self.directory / "gates").mkdir()
            self.witness = Witness(self.directory / "witness.jsonl")
            self.witness.path.touch()

            self.database = new_database(database_url)
            self.database.create(migrated_template(database_url) if migrate else None)
            cleanup.callback(self.database.drop)
            self.broker = new_broker(broker_url, self.directory)
            cleanup.callback(self.broker.clean_up)
            cleanup.callback(self._kill_processes)

            # Changes apply to processes that start afterwards.
            self.settings = {
                "DATABASES": {"default": self.database.settings | (database_options or {})},
                "CELERY_IMPORTS": [tasks] if tasks else [],
                **self.broker.settings(),
                **(settings or {}),
            }
            self._cleanup = cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        self._cleanup.close()

    def _kill_processes(self):
        if self._shell:
            self._shell.close()
        for process in self.processes:
            process.kill()

    # Processes. Each method takes `settings` and `env` for that process alone.

    def worker(
        self, *, pool="prefork", concurrency=2, queues=("default",), args=(), wait=True, **options
    ):
        """Start a worker. Its Celery host name is the `name` of the process returned."""
        name = f"worker{next(self._numbers)}@{self.broker.prefix}"
        arguments = [
            *(*CELERY, "worker", "--loglevel=INFO", f"--hostname={name}", f"--pool={pool}"),
            *(f"--concurrency={concurrency}", f"--queues={','.join(map(self.queue, queues))}"),
            *("--without-gossip", "--without-heartbeat", "--without-mingle", *args),
        ]
        worker = self.spawn(name, arguments, **options)
        if wait:
            self._start_shell()  # Both start in the time of one.
            worker.wait_for_log(f"{name} ready.")
        return worker

    def beat(self, *, scheduler=DATABASE_SCHEDULER, args=(), wait=True, settings=None, env=None):
        if scheduler == DATABASE_SCHEDULER:
            _skip_without_database_scheduler()
        name = f"beat{next(self._numbers)}"
        arguments = [
            *(*CELERY, "beat", "--loglevel=INFO", f"--scheduler={scheduler}"),
            *(f"--schedule={self.directory / name}", "--max-interval=1", *args),
        ]
        beat = self.spawn(name, arguments, settings=settings, env=env)
        if wait:
            beat.wait_for_log("beat: Starting...")
        return beat

    def spawn(self, name, arguments, *, settings=None, env=None, **popen_options):
        """Start Python in this site, for example with `["-m", "django", "maintenance", ...]`."""
        process = Process(
            name,
            [sys.executable, *arguments],
            self.directory / f"{name}-{next(self._numbers)}.log",
            cwd=self.directory,
            env=self.environ(settings, env),
            **popen_options,
        )
        self.processes.append(process)
        return process

    def manage(self, *arguments, check=True, settings=None, env=None, timeout=TIMEOUT):
        """Run a management command to its end, and return the `CompletedProcess`."""
        done = subprocess.run(
            [sys.executable, "-m", "django", *arguments],
            capture_output=True,
            check=False,
            cwd=self.directory,
            env=self.environ(settings, env),
            text=True,
            timeout=timeout,
        )
        if check and done.returncode:
            raise RuntimeError(f"{arguments} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def environ(self, settings=None, env=None):
        """Return the environment of a process that belongs to this site."""
        path = self.directory / f"settings-{next(self._numbers)}.pickle"
        path.write_bytes(pickle.dumps(self.settings | (settings or {})))
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CELERY_", "DATABASE_URL"))
        }
        return inherited | {
            "C_FORCE_ROOT": "1",  # A root worker refuses pickle without it.
            "DJANGO_SETTINGS_MODULE": "tests.harness.inside.settings",
            "PYTHONPATH": str(environment.REPOSITORY),
            "PYTHONUNBUFFERED": "1",
            "SITE_DIRECTORY": str(self.directory),
            "SITE_SETTINGS": str(path),
            **(env or {}),
        }

    # Acting inside the site.

    def call(self, function, /, *args, **kwargs):
        """Run a module-level function with the site's settings, models and Celery app."""
        self._start_shell()
        return self._shell.call(function, args, kwargs)

    def _start_shell(self):
        if self._shell and not self._shell.process.running:
            self._shell.close()
            self._shell = None
        self._shell = self._shell or Shell(self)

    def send(self, task, args=(), kwargs=None, **options):
        """Send a task by name, or a signature or canvas, and return the id of its result."""
        canvas = signature(task, args, kwargs) if isinstance(task, str) else task
        return self.call(actions.send, dict(canvas), options)

    def revoke(self, call_id, **options):
        self.call(actions.revoke, call_id, options)

    def schedule(self, task, every, **fields):
        """Add a `PeriodicTask` that is due now, and then every so many seconds."""
        _skip_without_database_scheduler()
        self.call(actions.schedule, task, every, fields)

    def queue(self, name):
        """Return the broker's name for a queue, as `send` and `schedule` need it."""
        return self.broker.queue(name)

    def open_gate(self, name):
        """Let task bodies past `wait_for_gate(name)`."""
        (self.directory / "gates" / name).touch()

    # Observing it.

    def state(self, call_id):
        return self.call(actions.read_result, call_id)[0]

    def info(self, call_id):
        """Return what the result backend stores with the call's state."""
        return self.call(actions.read_result, call_id)[1]

    def result(self, call_id, timeout=TIMEOUT):
        """Wait for a call to end, and return its value or its exception."""
        what = f"{call_id} to end"
        self.wait_until(lambda: self.state(call_id) in states.READY_STATES, what, timeout=timeout)
        return self.info(call_id)

    def status(self):
        """Return what `maintenance status --format json` prints."""
        return self.call(actions.read_status)

    def task_status(self, task):
        return next((row for row in self.status()["tasks"] if row["task"] == task), None)

    def streaks(self):
        """Return each `Deferral` row as a dict, by task name."""
        return self.call(actions.read_streaks)

    def wait_until(self, condition, what, **options):
        """Return the first true value of `condition()`, or raise with every process's log."""
        __tracebackhide__ = True
        return wait_until(condition, what, explain=self.describe, **options)

    def wait_for_state(self, call_id, state, **options):
        __tracebackhide__ = True
        self.wait_until(lambda: self.state(call_id) == state, f"{call_id} {state}", **options)

    def wait_for_event(self, event, *, count=1, timeout=TIMEOUT, **fields):
        """Wait until the witness has `count` such entries, and return the last of those."""
        __tracebackhide__ = True
        return self.wait_until(
            lambda: self.witness.events(event, **fields)[count - 1 :],
            f"{count} of {event} {fields}",
            timeout=timeout,
        )[0]

    def describe(self):
        witnessed = self.witness.path.read_text().splitlines()[-30:]
        return "\n".join([*map(Process.describe, self.processes), "--- witness", *witnessed])


def _skip_without_database_scheduler():
    if not find_spec("django_celery_beat"):
        raise unittest.SkipTest("django-celery-beat is not installed")


_templates = {}


def migrated_template(database_url):
    """Return a migrated database to copy, since copying is many times faster than migrating."""
    # A private server can take the address of one that has gone.
    if database_url not in _templates or not _templates[database_url].exists():
        site = Site(database_url=database_url, broker_url="filesystem://", migrate=False)
        atexit.register(_close_if_reachable, site)
        site.manage("migrate", timeout=3 * TIMEOUT)
        _templates[database_url] = site.database
    return _templates[database_url]


def _close_if_reachable(site):
    with contextlib.suppress(Exception):  # A private server has stopped by now.
        site.close()
