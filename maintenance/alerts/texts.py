"""What `NOTIFY` targets are sent: a text for each alert, or one digest of many."""

from maintenance.store.alerts import Text
from maintenance.wording import plural

from .alert import Alert

#: More alerts than this for one target, as when beat dies, go out as one message.
MOST_SENT_SINGLY = 10
_MOST_IN_DIGEST = 50


def of_review(alerts: list[Alert]) -> list[Text]:
    """`alerts` are worst first."""
    texts = list(map(_text, alerts))
    # A digest shows the last of its texts, and those should be the worst.
    return [digest(texts[::-1])] if len(texts) > MOST_SENT_SINGLY else texts


def digest(texts: list[Text]) -> Text:
    """Any of the texts may be a digest itself."""
    total, raised = sum(text.alerts for text in texts), sum(text.raised for text in texts)
    bodies: list[str] = []
    shown = 0
    # The newest, because a later alert of the same job is the one that still holds.
    for text in reversed(texts):
        if shown < _MOST_IN_DIGEST:
            bodies.insert(0, text.body)
            shown += text.alerts
    if left_out := total - shown:
        bodies.insert(0, f"Not shown: {plural(left_out, 'other alert')}. See `maintenance status`.")
    title = f"{plural(total, 'alert')}: {raised:,} raised, {total - raised:,} ended"
    return Text(title, "\n\n".join(bodies), max(text.severity for text in texts), total, raised)


def _text(alert: Alert) -> Text:
    # The text carries its time, because a retry may deliver it hours later.
    body = f"{alert.message}\nAs of {alert.at:%Y-%m-%d %H:%M:%S} UTC."
    return Text(alert.title, body, alert.severity, 1, int(alert.severity > 0))
