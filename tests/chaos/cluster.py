"""The servers and processes of a run."""

import contextlib
import threading

from celery import Celery

from tests.chaos import workload
from tests.faults.servers import PostgreSQL, Redis
from tests.harness import Site

#: The database itself notes each parking and drop. A worker killed at the commit could not.
_NOTE_PARKING = """
CREATE TABLE chaos_parked (task text, task_id text, call_id text, stage text, at float);
CREATE FUNCTION chaos_note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO chaos_parked
    VALUES (NEW.task, NEW.task_id, NEW.id, NEW.stage, date_part('epoch', clock_timestamp()));
    RETURN NULL;
END $$;
CREATE TRIGGER chaos_arrived AFTER INSERT ON maintenance_call
FOR EACH ROW WHEN (NEW.stage <> 'running' AND NEW.has_message) EXECUTE FUNCTION chaos_note();
CREATE TRIGGER chaos_stepped_aside AFTER UPDATE ON maintenance_call
FOR EACH ROW WHEN (OLD.stage = 'running' AND NEW.stage <> 'running') EXECUTE FUNCTION chaos_note();
CREATE TRIGGER chaos_dropped AFTER UPDATE ON maintenance_call
FOR EACH ROW WHEN (OLD.stage <> 'dropped' AND NEW.stage = 'dropped') EXECUTE FUNCTION chaos_note();
CREATE TRIGGER chaos_suspended AFTER UPDATE OF stage ON maintenance_call
FOR EACH ROW WHEN (NEW.stage = 'suspended' AND NEW.has_message) EXECUTE FUNCTION chaos_note();
"""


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

    def __init__(self, workers, env=None):
        with contextlib.ExitStack() as cleanup:
            self.postgresql = cleanup.enter_context(PostgreSQL())
            self.redis = cleanup.enter_context(Redis())
            self.site = site = cleanup.enter_context(self._new_site())
            # A fault that was cut short may have left one down, and the site cleans up in both.
            cleanup.callback(self.postgresql.start)
            cleanup.callback(self.redis.start)
            self.query(_NOTE_PARKING)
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
            database_url=self.postgresql.url,
            broker_url=self.redis.url,
            settings={
                "CELERY_RESULT_BACKEND": self.redis.results_url,
                "MAINTENANCE": {"LEASE_TTL": workload.LEASE_TTL, "SLOTS": workload.SLOTS},
            },
        )
        # A worker killed while it restores messages would stop all redelivery for five minutes.
        site.settings["CELERY_BROKER_TRANSPORT_OPTIONS"]["unacked_mutex_expire"] = 2
        return site

    def query(self, sql, params=None):
        return self.postgresql.query(sql, params, database=self.site.database.name)

    def send(self, order):
        self.sender.send_task(
            order.task,
            kwargs=order.kwargs,
            task_id=order.id,
            expires=order.expires,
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
                    self.site.witness.record("exited", how=service.process.describe(lines=1))
                    service.replace()
                service.lock.release()
