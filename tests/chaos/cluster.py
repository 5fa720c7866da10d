"""The servers and processes of a run."""

import contextlib
import threading

from celery import Celery

from tests.chaos import workload
from tests.chaos.brokers import BROKERS, Redis
from tests.chaos.databases import DATABASES
from tests.harness import Site


class Service:
    """A worker or beat, and its successors."""

    def __init__(self, site, start):
        self._site, self._start = site, start
        #: Held by whoever is ending or replacing the process.
        self.lock = threading.Lock()
        self.process = start()

    def replace(self):
        self._site.witness.record("killed", worker=self.process.name)
        self.process.kill()
        self.process = self._start()


class Cluster:
    """Running inside `with`. `env` is added to the workers' environment."""

    def __init__(self, workers, env=None, database="postgresql", broker="redis"):
        with contextlib.ExitStack() as cleanup:
            self.database = cleanup.enter_context(DATABASES[database]())
            self.broker = cleanup.enter_context(BROKERS[broker]())
            #: Keeps the results.
            self.redis = self.broker if broker == "redis" else cleanup.enter_context(Redis())
            self.site = site = cleanup.enter_context(self._new_site())
            # A fault that was cut short may have left one down, and the site cleans up in both.
            cleanup.callback(self.database.start)
            cleanup.callback(self.broker.start)
            self.database.note_parkings(site.database.name)
            self.sender = cleanup.enter_context(Celery(set_as_current=False))
            # Without a result backend, which would subscribe to each call's result.
            settings = {k: v for k, v in site.settings.items() if "RESULT" not in k}
            self.sender.config_from_object(settings, namespace="CELERY")

            def start_worker():
                return site.worker(concurrency=4, wait=False, env=env)

            self.workers = [Service(site, start_worker) for _ in range(workers)]
            self.beat = Service(site, lambda: site.beat(wait=False))
            self.wait_for_workers()
            self._cleanup = cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def _new_site(self):
        site = Site(
            "tests.chaos.tasks",
            database_url=self.database.url,
            broker_url=self.broker.url,
            settings={
                "CELERY_RESULT_BACKEND": self.redis.results_url,
                "MAINTENANCE": {
                    "LEASE_TTL": workload.LEASE_TTL,
                    "SLOTS": workload.SLOTS,
                    "RATES": workload.RATES,
                },
            },
        )
        site.settings.setdefault("CELERY_BROKER_TRANSPORT_OPTIONS", {}).update(self.broker.options)
        return site

    def query(self, sql, params=None):
        return self.database.query(sql, params, database=self.site.database.name)

    def send(self, order):
        self.sender.send_task(
            order.task,
            kwargs=order.kwargs,
            task_id=order.id,
            expires=order.expires,
            priority=order.priority,
            ignore_result=order.task in workload.IGNORE_RESULT,
        )
        self.site.witness.record("sent", id=order.id, task=order.task, revoke=order.revoke)

    def wait_for_workers(self):
        for worker in self.workers:
            worker.process.wait_for_log(" ready.")

    def stop_beat(self):
        self.beat.process.kill()
        self.beat = None

    def supervise(self):
        """Start again whatever has exited by itself, as an init system would."""
        for service in filter(None, (*self.workers, self.beat)):
            if service.lock.acquire(blocking=False):
                if not service.process.running:
                    self.site.witness.record("exited", how=service.process.describe(lines=30))
                    service.replace()
                service.lock.release()
