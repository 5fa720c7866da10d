import pytest

from tests.e2e.steps import TASKS
from tests.harness import Site


@pytest.fixture
def site(new_site):
    """A site of the test's own, with nothing running yet."""
    return new_site(TASKS)


@pytest.fixture(scope="module")
def running_site():
    """A site and a worker that a module shares, for tests that leave the lease free."""
    with Site(TASKS) as site:
        site.worker(concurrency=3)
        yield site
