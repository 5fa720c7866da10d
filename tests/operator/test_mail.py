"""Mail to the admins, configured by the `EMAIL_` settings or by Django 6.1's `MAILERS`."""

import socket

import django
import pytest
from django.core import mail

from maintenance.alerts import targets
from maintenance.store.alerts import Text

TEXT = Text(title="backup is failing", body="Three times.", severity=2)


@pytest.fixture(params=["EMAIL_", "MAILERS"])
def use_backend(request, settings):
    if request.param == "MAILERS" and django.VERSION < (6, 1):
        pytest.skip("MAILERS needs Django 6.1")
    settings.ADMINS = ["ops@example.com"]

    def use(name, **options):
        backend = f"django.core.mail.backends.{name}.EmailBackend"
        if request.param == "MAILERS":
            settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
            return
        for option, value in {"backend": backend, **options}.items():
            setattr(settings, f"EMAIL_{option.upper()}", value)

    return use


def send():
    (admins,) = targets.targets_of(["admins"])
    admins.send(TEXT)


@pytest.mark.parametrize("admin", ["ops@example.com", ("Ops", "ops@example.com")])
def test_the_admins_are_mailed_as_django_would(use_backend, settings, admin):
    use_backend("locmem")
    settings.ADMINS, settings.SERVER_EMAIL = [admin], "site@example.com"
    send()
    (message,) = mail.outbox
    assert (message.subject, message.body) == ("[Django] backup is failing", "Three times.")
    assert (message.from_email, message.to) == ("site@example.com", ["ops@example.com"])


def test_no_admins_means_no_mail(use_backend, settings):
    use_backend("locmem")
    settings.ADMINS = []
    send()
    assert mail.outbox == []


@pytest.mark.timeout(20)
@pytest.mark.parametrize(("ours", "projects"), [(0.05, None), (600, 0.05)])
def test_a_silent_server_is_given_up_on_and_the_projects_timeout_comes_first(
    use_backend, monkeypatch, ours, projects
):
    monkeypatch.setattr(targets, "_MAIL_TIMEOUT_SECONDS", ours)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_backend("smtp", host="127.0.0.1", port=silent.getsockname()[1], timeout=projects)
        with pytest.raises(OSError, match="timed out"):
            send()
