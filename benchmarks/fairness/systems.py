"""Starts each system on a site of its own, and sends it calls."""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

from celery import current_app

from benchmarks import history
from benchmarks.contenders import OURS
from benchmarks.fairness.work import IO_SLOTS, calls
from benchmarks.sites import POOL_SIZE, new_site, start_worker, wait_for_entries

#: Calls that run first, so that processes have connected. The witness has an entry for each.
WARM_UP = 2 * POOL_SIZE
#: Starts a second on the lease `api`.
RATE = 20
_BATCH = 1000


class System:
    @contextmanager
    def running(self, task, **settings):
        with self.new_site(**settings) as site:
            self.start(site, task)
            for number in range(WARM_UP):
                self.send(site, task, calls(f"warm-up-{number}", 1, 0.05))
            wait_for_entries(site, WARM_UP)
            yield site

    def send(self, site, task, calls):
        """Returns when the last batch began to be sent."""
        for start in range(0, len(calls), _BATCH):
            sent_at = site.call(self.publish, task, calls[start : start + _BATCH])
        return sent_at

    def hold(self, site, task):
        """Keep the lock until `site.open_gate("held")`. That makes two entries in all."""
        self.send(site, task, [{"tenant": "holder", "gate": "held"}])
        site.wait_for_event("holding")

    def wait_until_stored(self, site, count):
        """A peer has stored a call by the time it is sent."""


class Ours(System):
    label = OURS

    def new_site(self, **settings):
        limits = {"SLOTS": {"io": IO_SLOTS}, "RATES": {"api": f"{RATE}/s"}}
        return new_site("benchmarks.fairness.tasks", MAINTENANCE=limits, **settings)

    def start(self, site, task):
        start_worker(site)

    def publish(self, task, calls):
        sent_at = time.time()
        with current_app.producer_or_acquire() as producer:
            for call in calls:
                current_app.tasks[task].apply_async(kwargs=call, producer=producer)
        return sent_at

    def wait_until_stored(self, site, count):
        def stored():
            return site.call(history.counts)["calls"] >= count

        site.wait_until(stored, f"{count} calls", timeout=60 + count / 20, interval=0.5)


@dataclass
class Peer(System):
    label: str
    module: str  # has `serve(task)` and `send(task, call)`

    def new_site(self):
        return new_site(None, apps=())

    def start(self, site, task):
        code = f"import {self.module} as peer; peer.serve({task!r})"
        site.spawn("peer", ["-c", code]).wait_for_log("Serving.")

    def publish(self, task, calls):
        send, sent_at = import_module(self.module).send, time.time()
        for call in calls:
            send(task, call)
        return sent_at


ours = Ours()
SYSTEMS = {
    "ours": ours,
    "dbos": Peer("DBOS, 2 ms polling", "benchmarks.fairness.dbos_app"),
    "procrastinate": Peer("Procrastinate, 50 ms polling", "benchmarks.fairness.procrastinate_jobs"),
}
