"""What operators have been told, and what is still on its way to them."""

from django.db import models

from .base import ExactTextField, NameField, Table


class Alarm(Table):
    """The stored form of `rules.alerting.Alarm`."""

    id = NameField(primary_key=True)  # the job's; the task's name in a row from format 1
    task = NameField()
    job_name = ExactTextField()
    told = models.CharField(max_length=255)
    raised_at = models.FloatField()
    good_since = models.FloatField(null=True)
    calm_seconds = models.FloatField()
    cleared = models.BooleanField()


class Failure(Table):
    """A job's latest failure for good, until a review has seen it. A success does not delete it."""

    id = models.CharField(primary_key=True, max_length=32)
    kind = models.CharField(max_length=16)
    name = NameField()
    task = NameField()
    lease_set = models.TextField()
    failed_at = models.FloatField()
    failure = NameField()


class Notice(Table):
    """One alert, or a digest, that one `NOTIFY` target has yet to receive."""

    target = models.CharField(max_length=64)  # a keyed hash: a URL is a secret
    title = ExactTextField()
    body = ExactTextField()
    severity = models.SmallIntegerField()
    alerts = models.IntegerField()
    raised = models.IntegerField()
    created_at = models.FloatField()
    due_at = models.FloatField()
    attempts = models.IntegerField()
    claim = models.CharField(max_length=32)
