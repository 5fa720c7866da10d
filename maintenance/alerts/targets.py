"""The places that `NOTIFY` names. A URL holds a secret, so none leaves this module."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.core import mail
from django.utils.crypto import salted_hmac

from maintenance.store.alerts import Text

_MAIL_TIMEOUT_SECONDS = 20
_APPRISE_TYPES = ("success", "warning", "failure", "failure")  # by severity
#: Chat services read these as the start of a mention or a link, even in plain text.
_MENTION = re.compile(r"@|<(?=\s*(?:[!#]|\w+:))")
_ZERO_WIDTH_SPACE = "\u200b"

_LOGGERS_THAT_QUOTE_URLS = ("apprise", "urllib3.connection", "urllib3.connectionpool")
_handling_url = ContextVar("maintenance_handling_url", default=False)


class NotDeliveredError(Exception):
    """Apprise has refused the URL, or the service the message."""


@dataclass(frozen=True, slots=True)
class Target:
    label: str  # for messages
    _address: str = field(repr=False)

    @property
    def key(self) -> str:
        """For the outbox. Keyed, since a short password could be guessed from a plain hash."""
        return salted_hmac("maintenance.alerts", self._address, algorithm="sha256").hexdigest()

    @property
    def is_mail(self) -> bool:
        return self._address == "admins"

    def is_valid_url(self) -> bool:
        with _unlogged():
            return bool(self._apprise())

    def send(self, text: Text) -> None:
        if self.is_mail:
            _mail_admins(text)
            return
        with _unlogged():
            delivered = self._apprise().notify(
                title=text.title,
                body=_MENTION.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text.body),
                body_format="text",
                notify_type=_APPRISE_TYPES[text.severity],
            )
        if not delivered:
            raise NotDeliveredError

    def _apprise(self) -> Any:
        from apprise import Apprise, AppriseAsset

        # With either default it would send from a thread pool, which a worker's exit waits for.
        asset = AppriseAsset(async_mode=False, service_timeout=0)
        # In a list, or Apprise would split the URL at commas and spaces.
        return Apprise([self._address], asset=asset)


def targets_of(notify: Iterable[str]) -> list[Target]:
    labelled = {
        address: Target(f"NOTIFY[{position}]", address) for position, address in enumerate(notify)
    }
    return list(labelled.values())


def _mail_admins(text: Text) -> None:
    """As Django's `mail_admins`, which from 6.1 has no supported way to set a timeout."""
    mailers = getattr(mail, "mailers", None)
    mailer: Any = mail.get_connection() if mailers is None else mailers.default
    # SMTP waits for ever by default. The backend is a new instance, so no other mail is affected.
    if getattr(mailer, "timeout", 0) is None:
        mailer.timeout = _MAIL_TIMEOUT_SECONDS
    admins: list[Any] = list(settings.ADMINS)
    message = mail.EmailMessage(
        subject=f"{settings.EMAIL_SUBJECT_PREFIX}{text.title}",
        body=text.body,
        from_email=settings.SERVER_EMAIL,
        # Before Django 6.0 each admin is a name and an address.
        to=[admin[1] if isinstance(admin, list | tuple) else admin for admin in admins],
    )
    if admins:
        mailer.send_messages([message])


@contextmanager
def _unlogged() -> Iterator[None]:
    for name in _LOGGERS_THAT_QUOTE_URLS:
        logging.getLogger(name).addFilter(_is_of_other_work)
    token = _handling_url.set(True)
    try:
        yield
    finally:
        _handling_url.reset(token)


def _is_of_other_work(_: logging.LogRecord) -> bool:
    return not _handling_url.get()
