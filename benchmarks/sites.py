"""Throw-away sites, as close to stock Django and Celery as the test harness allows."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from tests.harness import Site, environment

DATABASE_URLS = {
    "sqlite": "sqlite://",
    "postgresql": os.environ.get("DATABASE_URL") or "postgres://postgres@127.0.0.1:5432/postgres",
    "mariadb": os.environ.get("MARIADB_URL") or "mysql://root@127.0.0.1:3306/mysql",
}
REDIS_URL = (
    environment.BROKER_URL
    if environment.BROKER_URL.startswith("redis")
    else "redis://127.0.0.1:6379/0"
)
POOL_SIZE = 4


class InvalidRunError(Exception):
    """The run did not do the work it was to be timed on."""


def require(condition, problem):
    if not condition:
        raise InvalidRunError(problem)


def new_site(tasks, *, apps=("maintenance",), database="postgresql", checkout=None, **settings):
    """With `checkout`, the site runs that copy of the library instead of this one."""
    site = Site(
        tasks,
        database_url=DATABASE_URLS[database],
        broker_url=REDIS_URL,
        migrate=not checkout,
        settings={
            "INSTALLED_APPS": [*apps, "tests.harness.inside"],
            "ROOT_URLCONF": None,
            "CELERY_RESULT_BACKEND": None,
            **settings,
        },
    )
    if checkout:
        with ExitStack() as on_error:
            on_error.enter_context(site)
            # A site's processes look for modules in its directory first.
            (site.directory / "maintenance").symlink_to(checkout / "maintenance")
            require(site.call(library_in_use) == checkout, f"{checkout} was not imported.")
            site.manage("migrate")
            on_error.pop_all()
    return site


def library_in_use():
    import maintenance

    return Path(maintenance.__file__).resolve().parents[1]


def start_worker(site, **options):
    """Start a prefork worker at Celery's default log level, which writes no line per task."""
    return site.worker(concurrency=POOL_SIZE, args=["--loglevel=WARNING"], wait=False, **options)


def wait_for_entries(site, count):
    """Wait until the witness has so many entries, at almost no cost to what is being timed.

    That may take any time, but a witness that falls silent is an error.
    """
    with site.witness.path.open("rb") as file:
        while count > 0:
            count -= site.wait_until(file.read, f"{count} more entries", interval=0.2).count(b"\n")
            time.sleep(0.2)  # or this loop would chase every entry
