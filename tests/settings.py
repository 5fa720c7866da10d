"""Settings for tests that run in process, on the database that DATABASE_URL names."""

import os
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import dj_database_url
import django

# Several test runs may share one server.
_name = f"maintenance_test_{uuid.uuid4().hex[:12]}"

if os.environ.get("DATABASE_URL", "").startswith(("postgres", "mysql")):
    _database = dj_database_url.config() | {"TEST": {"NAME": _name}}
else:
    # A file, because threads and second connections cannot share a database in memory.
    _file = str(Path(tempfile.gettempdir(), f"{_name}.sqlite3"))
    _database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": _file,
        # No test here survives a power cut, so no commit need wait for the disk.
        "OPTIONS": {"init_command": "PRAGMA synchronous = OFF"},
        "TEST": {"NAME": _file},
    }

DATABASES = {"default": _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_beat",
    "maintenance",
]
# It cannot be installed beside Django 6.1. Anywhere else its absence is an error, not a skip.
if django.VERSION >= (6, 1) and not find_spec("django_celery_beat"):
    INSTALLED_APPS.remove("django_celery_beat")

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
ROOT_URLCONF = "tests.harness.urls"
STATIC_URL = "static/"

SECRET_KEY = "for tests only"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
TIME_ZONE = "UTC"
USE_TZ = True

CELERY_BROKER_URL = "memory://"
CELERY_RESULT_BACKEND = "cache+memory://"
