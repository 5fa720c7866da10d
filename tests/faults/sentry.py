"""Sentry's Celery integration, reporting to the witness instead of a server."""

import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from tests.harness.inside import record


class WitnessTransport(Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            payload = item.payload.json
            if item.type == "check_in":
                record("check-in", monitor=payload["monitor_slug"], status=payload["status"])
            elif item.type == "event":
                errors = payload.get("exception", {}).get("values", [])
                record("sentry error", what=errors[-1]["type"] if errors else payload["logentry"])
            elif item.type == "span":
                for span in payload["items"]:
                    record("span", name=span["name"], status=span["status"])


def install():
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        integrations=[CeleryIntegration(monitor_beat_tasks=True)],
        traces_sample_rate=1,
        transport=WitnessTransport,
    )
