"""A site's settings: those of the in-process tests, then whatever the `Site` chose."""

import os
import pickle
from pathlib import Path

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "django_celery_results", "tests.harness.inside"]
CELERY_RESULT_CHORD_RETRY_INTERVAL = 0.2

globals().update(pickle.loads(Path(os.environ["SITE_SETTINGS"]).read_bytes()))
