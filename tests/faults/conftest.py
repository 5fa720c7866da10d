import os

import pytest

from tests.faults.proxy import Proxy
from tests.faults.servers import MariaDB, MySQL, PostgreSQL, Redis

#: Longer than any test may take: with this TTL, a lease that comes free has not simply expired.
ENDLESS = 3600


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    """MariaDB, or the MySQL that is installed in the folder FAULTS_MYSQL_PREFIX."""
    prefix = os.environ.get("FAULTS_MYSQL_PREFIX")
    with MySQL(prefix) if prefix else MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def make_site(postgresql, redis, new_site):
    """Make sites on the private servers. The results are kept apart from the broker's messages."""

    def make(*, ttl=ENDLESS, maintenance=None, settings=None, **options):
        settings = {
            "CELERY_RESULT_BACKEND": redis.results_url,
            "MAINTENANCE": {"LEASE_TTL": ttl, **(maintenance or {})},
            **(settings or {}),
        }
        options = {"database_url": postgresql.url, "broker_url": redis.url, **options}
        return new_site("tests.faults.tasks", settings=settings, **options)

    yield make
    # For the sites' cleanup and the next test, should this one have failed during an outage.
    postgresql.start()
    redis.start()


@pytest.fixture
def proxy(postgresql):
    with Proxy(postgresql.port) as proxy:
        yield proxy
