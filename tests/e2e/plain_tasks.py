"""The tasks of a site that has uninstalled the app."""

from celery import shared_task

from tests.harness.inside import record


@shared_task(name="double")
def double(x):
    record("start")
    return 2 * x


@shared_task(name="foreign")
def foreign():
    record("start")
    return "foreign result"
