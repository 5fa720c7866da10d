"""A second Celery app on the site's database, with another broker. Other workers never load it."""

from celery import Celery
from django.conf import settings

app = Celery("other", set_as_current=False)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.update(CELERY_BROKER_URL=settings.OTHER_BROKER_URL)
