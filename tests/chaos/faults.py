"""What goes wrong during a run. Each fault undoes itself, and tells the witness what it did."""

import json
import signal
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from tests.chaos import schedules
from tests.chaos.workload import LEASE_TTL

#: By the name of its method: how many of 1,000 faults are of this kind.
SHARES = {
    "kill_pool_process": 250,
    "drop_database_connections": 250,
    "freeze_briefly": 170,
    "redeliver_messages": 138,
    "edit_schedules": 50,
    "flush_broker": 40,
    "freeze_past_expiry": 30,
    "kill_worker": 25,
    "crash_database": 16,
    "crash_broker": 12,
    "restart_worker": 10,
    "kill_beat": 5,
    "freeze_worker": 4,
}


def plan(random, count, without=()):
    """The names of `count` faults. Every kind comes up once before any is repeated."""
    shares = {name: share for name, share in SHARES.items() if name not in without}
    names = [*shares, *random.choices(list(shares), shares.values(), k=count)][:count]
    random.shuffle(names)
    return names


class Faults:
    """Each method may run beside any other, and draws its choices from the `random` it is given."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._record = cluster.site.witness.record
        self._database, self._broker, self._victims = (threading.Lock() for _ in range(3))
        self._frozen = set()

    def kill_pool_process(self, random):
        victim = self._pool_process(random)
        self._record("killed", victim=victim.pid)
        _signal([victim], signal.SIGKILL)

    def kill_worker(self, random):
        worker = random.choice(self._cluster.workers)
        with worker.lock:
            worker.replace()

    def restart_worker(self, random):
        worker = random.choice(self._cluster.workers)
        with worker.lock:
            with suppress(TimeoutError):  # An init system loses patience too.
                worker.process.stop(timeout=10)
            worker.replace()

    def kill_beat(self, random):
        with self._cluster.beat.lock:
            self._cluster.beat.replace()

    def freeze_briefly(self, random):
        self._freeze(lambda: [self._pool_process(random)], random.uniform(0.05, 0.4))

    def freeze_past_expiry(self, random):
        choose = self._contested_holder if random.random() < 0.75 else self._pool_process
        self._freeze(lambda: [choose(random)], LEASE_TTL + random.uniform(0.5, 2))

    def freeze_worker(self, random):
        worker = random.choice(self._cluster.workers)

        def whole_worker():
            with suppress(psutil.NoSuchProcess):
                return [psutil.Process(worker.process.pid), *worker.process.children()]
            return []

        with worker.lock:
            self._freeze(whole_worker, LEASE_TTL + random.uniform(0.5, 2))

    def drop_database_connections(self, random):
        # Not an outage: it excuses no lost hold.
        with self._database:
            self._cluster.database.drop_connections(self._cluster.site.database.name)

    def crash_database(self, random):
        long = random.random() < 0.15
        with self._database, self._period("outage"):
            self._cluster.database.crash()
            time.sleep(LEASE_TTL + 1 if long else random.uniform(0, 0.5))
            self._cluster.database.start()

    def crash_broker(self, random):
        with self._broker:
            self._cluster.broker.crash()
            time.sleep(random.uniform(0, 0.5))
            self._cluster.broker.start()

    def flush_broker(self, random):
        with self._broker:
            destroyed = self._cluster.broker.flush(self._cluster.site)
        self._record("flushed", attempts=destroyed)

    def redeliver_messages(self, random):
        with self._broker:
            self._cluster.broker.redeliver(self._cluster.site)

    def edit_schedules(self, random):
        # The site's shell does one thing at a time, and the database has to be up for it.
        with self._database:
            self._cluster.site.call(schedules.edit, random.random())

    def _freeze(self, choose, seconds):
        chosen = choose()
        with self._victims:
            victims = [victim for victim in chosen if victim.pid not in self._frozen]
            pids = [victim.pid for victim in victims]
            self._frozen.update(pids)
        with self._period("frozen", victims=pids):
            _signal(victims, signal.SIGSTOP)
            time.sleep(seconds)
            _signal(victims, signal.SIGCONT)
        self._frozen.difference_update(pids)

    def _pool_process(self, random):
        """One that is inside a body or a lease transaction if any is: an idle one proves little."""
        alive, latest = self._pool_processes(), _latest_entries(self._cluster.site.witness.path)
        wanted = random.choice([("start", "unit"), ("arrived", "end")])
        busy = [alive[pid] for pid in latest.keys() & alive if latest[pid]["event"] in wanted]
        return random.choice(busy or list(alive.values()))

    def _contested_holder(self, random):
        """One that has just taken the lease that beat's tasks are always asking for."""
        alive = self._pool_processes()
        for _ in range(400):
            for pid, entry in _latest_entries(self._cluster.site.witness.path).items():
                if pid in alive and "heavy" in entry.get("leases", ()):
                    return alive[pid]
            time.sleep(0.005)
        return self._pool_process(random)

    def _pool_processes(self):
        def thawed():
            children = []
            for worker in self._cluster.workers:
                with suppress(psutil.NoSuchProcess):
                    children += worker.process.children()
            return {child.pid: child for child in children if child.pid not in self._frozen}

        return self._cluster.site.wait_until(thawed, "a pool process")

    @contextmanager
    def _period(self, event, **fields):
        began = time.time()
        yield
        self._record(event, began=began, **fields)


def _latest_entries(path, tail=4096):
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - tail))
        entries = map(json.loads, file.read().split(b"\n")[1:-1])
    return {entry["pid"]: entry for entry in entries}


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
