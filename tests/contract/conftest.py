import pytest

from maintenance.testing import captured_deferrals

from .stage import Stage


@pytest.fixture
def new_stage(transactional_db, monkeypatch):
    stages = []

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
