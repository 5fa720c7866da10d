"""The places that `NOTIFY` names. A URL holds a secret, so none leaves this module."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.core.mail import get_connection, mail_admins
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
            connection = get_connection(timeout=settings.EMAIL_TIMEOUT or _MAIL_TIMEOUT_SECONDS)
            mail_admins(text.title, text.body, connection=connection)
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
