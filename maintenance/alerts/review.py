"""Compares the status with what operators have been told, and tells them the difference."""

import logging
from collections.abc import Iterator
from functools import partial

from maintenance.background import BackgroundCall
from maintenance.conf import config
from maintenance.operations import clocks
from maintenance.rules.alerting import Change, advance
from maintenance.rules.states import State
from maintenance.signals import task_alert
from maintenance.status.current import Status, TaskStatus, read_status
from maintenance.store import alerts, registry
from maintenance.store.alerts import Stored, Text

from . import outbox
from .alert import ALL_TASKS, Alert, compose
from .targets import targets_of

logger = logging.getLogger("maintenance")

_LOG_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.ERROR)  # by severity
#: How long one alert's signal receivers may delay the signal for the next alert.
_RECEIVER_SECONDS = 2


def review() -> None:
    """Any number of processes may do this at once: each change is announced by one of them."""
    raised: list[Alert] = []
    try:
        for alert in _changes():
            raised.append(alert)
            logger.log(_LOG_LEVELS[alert.severity], "%s", alert.message, extra={"alert": alert})
    finally:
        if raised and task_alert.has_listeners(Alert):
            BackgroundCall(partial(_signal, raised))
    outbox.dispatch()


def _changes() -> Iterator[Alert]:
    # The alarms are read before the status. So a sweeper whose status is out of date also has an
    # old version of the alarm, and its conditional write fails.
    now, stored = alerts.read_alarms()
    status = read_status()
    if any(task.severity and task.facts.on_estimate for task in status.tasks):
        # Lateness that rests on an estimated start may vanish once the real one is stored.
        clocks.start()
        status = read_status()
    keys = [target.key for target in targets_of(config().notify)]
    for name, severity, task in _severities(status, stored):
        old, version = stored.get(name, Stored())
        new, change = advance(old, severity, now)
        if new == old:
            continue
        if task and severity and not task.facts.first_seen_at:
            # Register the task, or a sweeper that lacks its code would think it was forgotten.
            registry.register([task.facts.spec])
        incident = old if change == Change.FORGOTTEN else new
        alert = compose(name, change, incident, status, task, now) if change else None
        text = _text(alert) if alert else None
        if alerts.replace_alarm(name, version, new, text, keys) and alert:
            yield alert


def _severities(
    status: Status, stored: dict[str, Stored]
) -> Iterator[tuple[str, int | None, TaskStatus | None]]:
    yield ALL_TASKS, status.severity if status.error else 0, None
    if status.error:
        return  # one alert, not one for each task; and no task has been seen to recover
    # A forgotten task whose code is still there shows as new and unregistered.
    known = {t.name: t for t in status.tasks if t.state != State.NEW or t.facts.first_seen_at}
    for name, task in known.items():
        yield name, task.severity, task
    for name in sorted(stored.keys() - known.keys() - {ALL_TASKS}):
        yield name, None, None


def _text(alert: Alert) -> Text:
    # The text carries its time, because a retry may deliver it hours later.
    body = f"{alert.message}\nAs of {alert.at:%Y-%m-%d %H:%M:%S} UTC."
    return Text(alert.title, body, alert.severity)


def _signal(raised: list[Alert]) -> None:
    for alert in raised:
        BackgroundCall(partial(task_alert.send_robust, Alert, alert=alert)).wait(_RECEIVER_SECONDS)
