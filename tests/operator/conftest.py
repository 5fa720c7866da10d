import pytest

from .watched import serving_hook


@pytest.fixture
def hook():
    with serving_hook() as served:
        yield served
