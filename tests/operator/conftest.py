import django
import pytest
from django.utils import timezone

from maintenance.signals import task_alert
from maintenance.values import model_datetime

from .watched import now, serving_hook


@pytest.fixture
def admins(settings):
    address = "ops@example.com"
    settings.ADMINS = [address if django.VERSION >= (6,) else ("Ops", address)]
    settings.EMAIL_SUBJECT_PREFIX = ""
    settings.MAINTENANCE = {"NOTIFY": "admins"}


@pytest.fixture
def alerts(stage):
    seen = []

    def receive(alert, **_):
        seen.append(alert)

    task_alert.connect(receive)
    yield seen
    task_alert.disconnect(receive)


@pytest.fixture
def hook():
    with serving_hook() as served:
        yield served


@pytest.fixture
def django_on_stage_time(stage, monkeypatch):
    monkeypatch.setattr(timezone, "now", lambda: model_datetime(now()))
