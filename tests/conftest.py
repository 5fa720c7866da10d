import contextlib
import os
import shutil
from urllib.parse import urlsplit

import celery
import django
import pytest
from celery import Celery

from maintenance.celery import apps as celery_apps
from maintenance.runtime import recorder
from maintenance.store import database, prepared
from maintenance.testing import captured_deferrals
from tests.contract.stage import Stage
from tests.harness import Site, environment

PROGRAMS_BY_MARKER = {
    "browser": ("chromium", "chromedriver"),
    "promtool": ("promtool",),
    "servers": (),
}

# Without a default app, a stray `delay()` would look for RabbitMQ on this machine.
default_app = Celery("tests")
default_app.config_from_object("django.conf:settings", namespace="CELERY")
default_app.set_default()


def pytest_report_header():
    database, broker = urlsplit(environment.DATABASE_URL), urlsplit(environment.BROKER_URL)
    versions = f"Django {django.__version__}, Celery {celery.__version__}"
    return f"{versions}, database: {database.scheme}, broker: {broker.scheme}"


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "new_site" in item.fixturenames or hasattr(item.module, "Site"):
            item.add_marker("site")


def pytest_runtest_setup(item):
    """Skip a test whose programs are missing, except in CI, where that is a failure."""
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    missing = [
        program
        for name, programs in PROGRAMS_BY_MARKER.items()
        for marker in item.iter_markers(name)
        for program in (*programs, *marker.args)
        if not shutil.which(program, path=search_path)
    ]
    if missing:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"Not installed: {', '.join(missing)}")


@pytest.fixture
def new_site():
    """Make `Site`s that are removed when the test ends."""
    with contextlib.ExitStack() as sites:

        def make(*args, **kwargs):
            site = sites.enter_context(Site(*args, **kwargs))
            sites.callback(lambda: print(site.describe()))  # Shown if the test failed.
            return site

        yield make


@pytest.fixture
def new_stage(transactional_db, monkeypatch):
    """Make `Stage`s. Status sees their tasks alone, not those of apps that other tests left."""
    stages = []
    monkeypatch.setattr(celery_apps, "loaded", lambda: [made.app for made in stages])

    def make(**conf):
        stages.append(Stage(monkeypatch, **conf))
        return stages[-1]

    yield make
    for made in stages:
        made.close()


@pytest.fixture
def stage(new_stage):
    return new_stage()


@pytest.fixture
def outcomes():
    with captured_deferrals() as captured:
        yield captured


@pytest.fixture(autouse=True)
def _wait_for_watched_runs(monkeypatch):
    """So that a test finds their records on a slow machine too."""
    monkeypatch.setattr(recorder, "PATIENCE_SECONDS", 30)


@pytest.fixture(autouse=True)
def _prepare_every_statement(monkeypatch):
    """As a worker comes to on PostgreSQL. Tests with real processes meet the plain form as well."""
    connect = database.connect
    monkeypatch.setattr(database, "connect", lambda lasting: connect(lasting=True))
    monkeypatch.setattr(prepared, "_PREPARE_AT", 1)
