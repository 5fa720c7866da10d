"""What fairness costs the calls whose leases are free."""

from contextlib import contextmanager

from celery import current_app

from benchmarks import throughput
from benchmarks.fairness import latency
from benchmarks.fairness.systems import ours
from benchmarks.fairness.work import calls, runs_of, span
from benchmarks.sites import require, start_worker


def beside_contention(options):
    count = 60 if options.quick else 600
    with _distant_site() as site, _distant_site() as other:
        # A worker each, so that the two kinds of work meet only in the database.
        start_worker(site, queues=["free"])
        _speed(site, "warm-up", 40)
        alone = _speed(site, "alone", count)
        with _contention(site, 2 * count):
            beside = _speed(site, "beside", count)
        # The same load on the machine's cores, with no table or lock in common.
        with _contention(other, 2 * count):
            apart = _speed(site, "apart", count)
    title = "Speed of unrelated tasks while one lease is contended, 2 ms from the database"
    return {
        (title, "x"): beside / alone,
        ("The same, against that contention in another database", "x"): beside / apart,
    }


@contextmanager
def _distant_site():
    with ours.new_site() as site:
        database = site.settings["DATABASES"]["default"]
        with latency.delayed((database["HOST"], database["PORT"] or 5432), 0.002) as port:
            database |= {"HOST": latency.HOST, "PORT": port}
            yield site


@contextmanager
def _contention(site, count):
    worker = start_worker(site)
    ours.hold(site, "serial")
    ours.send(site, "serial", calls("contended", count))
    ours.wait_until_stored(site, count + 1)
    site.open_gate("held")
    yield
    require(len(runs_of(site, "contended")) < count, "The contention ended too soon.")
    worker.stop()


def _speed(site, label, count):
    tenants = [f"{label}-{number}" for number in range(count)]
    site.call(publish_free, tenants, site.queue("free"))

    def ended():
        return site.witness.path.read_text().count(f'"{label}-') == count

    site.wait_until(ended, f"{count} calls", interval=0.2)
    return count / span(runs_of(site, *tenants))


def publish_free(tenants, queue):
    for tenant in tenants:
        current_app.tasks["own"].apply_async([tenant], queue=queue)


def free_leases(options):
    count = 100 if options.quick else 1000
    own, theirs = (
        throughput.drain(throughput.CONTENDERS[name], count)["per_second"]
        for name in ("ours", "pglock")
    )
    return {("Empty tasks on free leases, against django-pglock", "x"): own / theirs}
