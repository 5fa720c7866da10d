"""The database and broker that the environment asks the tests to use."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

# Celery lets CELERY_BROKER_URL override every app's own configuration, which would point all the
# apps of this process at one shared broker. It moves to a name that xdist workers still inherit.
if "CELERY_BROKER_URL" in os.environ:
    os.environ["HARNESS_BROKER_URL"] = os.environ.pop("CELERY_BROKER_URL")

BROKER_URL = os.environ.get("HARNESS_BROKER_URL") or "filesystem://"
DATABASE_URL = os.environ.get("DATABASE_URL") or "sqlite://"
