"""Compares the status with what operators have been told, and tells them the difference."""

import logging
from functools import partial

from maintenance.background import BackgroundCall
from maintenance.conf import config
from maintenance.operations import clocks
from maintenance.rules.alerting import Alarm, Change, advance
from maintenance.rules.states import RANK, State
from maintenance.signals import task_alert
from maintenance.status.current import read_status
from maintenance.store import alerts, registry
from maintenance.store.alerts import Subject
from maintenance.wording import plural

from . import outbox, texts
from .alert import Alert, compose
from .observations import observations
from .targets import targets_of

logger = logging.getLogger("maintenance")

_LOG_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.ERROR)  # by severity
_MOST_LOGGED = 50
#: How long one alert's signal receivers may delay the signal for the next alert.
_RECEIVER_SECONDS = 2


def review() -> None:
    """Any number of processes may do this at once: each change is announced by one of them."""
    raised = _announce()
    if raised and task_alert.has_listeners(Alert):
        BackgroundCall(partial(_signal, raised))
    for alert in raised[:_MOST_LOGGED]:
        logger.log(_LOG_LEVELS[alert.severity], "%s", alert.message, extra={"alert": alert})
    if unlogged := raised[_MOST_LOGGED:]:
        level = _LOG_LEVELS[max(alert.severity for alert in unlogged)]
        logger.log(level, "%s not logged.", plural(len(unlogged), "more alert"))
    outbox.dispatch()


def _announce() -> list[Alert]:
    """Stores and posts every change in one transaction. Returns the alerts, worst first."""
    # The alarms are read before the status. So a sweeper whose status is out of date also has an
    # old version of them, and its conditional write fails.
    stored = alerts.read_state()
    status = read_status()
    if any(task.severity and task.facts.on_estimate for task in status.tasks) and status.sound:
        # Lateness that rests on an estimated start may vanish once the real one is stored.
        clocks.start()
        status = read_status()
    # Register a bad task, or a sweeper that lacks its code would think it was forgotten.
    unregistered = [t.facts.spec for t in status.tasks if t.severity and not t.facts.first_seen_at]
    if unregistered and status.sound:
        registry.register(unregistered)

    changed: dict[Subject, Alarm] = {}
    raised = []
    for seen in observations(status, stored):
        new, change, state = advance(seen.alarm, seen.state, stored.now, failed=bool(seen.failure))
        if new != stored.alarm(seen.subject.id):
            changed[seen.subject] = new
        if change:
            incident = seen.alarm if change == Change.FORGOTTEN else new
            raised.append(compose(seen, change, state, incident, status, stored.now))
    raised = _in_order(raised)
    keys = [target.key for target in targets_of(config().notify)]
    # While the status is unsound no job is looked at, so its failure is still owed an alert.
    spent = stored if status.sound else stored._replace(failures=[], of_tasks={})
    if not (changed or spent.failures or spent.of_tasks):
        return []
    return raised if alerts.store(spent, changed, texts.of_review(raised), keys) else []


def _in_order(raised: list[Alert]) -> list[Alert]:
    """Worst first. But where an edit has given a name to another job, the old one's end leads."""
    raised = sorted(raised, key=lambda a: (-a.severity, RANK[State(a.state or State.NEW)]))
    places: dict[tuple[str, str], int] = {}
    for alert in raised:
        places.setdefault((alert.task_name, alert.job), len(places))
    return sorted(raised, key=lambda a: (places[a.task_name, a.job], a.change != Change.FORGOTTEN))


def _signal(raised: list[Alert]) -> None:
    for alert in raised:
        BackgroundCall(partial(task_alert.send_robust, Alert, alert=alert)).wait(_RECEIVER_SECONDS)
