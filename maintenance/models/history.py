"""What has happened. Rows are pruned after `KEEP_HISTORY`."""

from django.db import models

from .base import ExactTextField, NameField, Table


class Run(Table):
    """One ended hold of one lease. A run that took several has one row each, and one is `first`."""

    task = NameField()
    lease = NameField()
    first = models.BooleanField(db_column="is_first")
    shared = models.BooleanField(db_default=False)
    call_id = models.CharField(max_length=48)
    task_id = NameField()
    twin = models.CharField(max_length=32)
    token = models.CharField(max_length=32, null=True)
    job_id = models.CharField(max_length=32)  # empty in runs from before format 2
    job_name = NameField()
    arrived_at = models.FloatField(null=True)
    fence = models.BigIntegerField()
    waiting_since = models.FloatField(null=True)
    started_at = models.FloatField()
    ended_at = models.FloatField()
    result = models.CharField(max_length=16)
    error = NameField()
    host = NameField()
    pid = models.IntegerField()

    class Meta(Table.Meta):
        indexes = (
            # With everything that the report reads, so that it never visits the rows.
            models.Index(
                fields=[
                    "task",
                    "ended_at",
                    "result",
                    "first",
                    "started_at",
                    "lease",
                    "job_name",
                    "shared",
                ],
                name="maintenance_run_task",
            ),
            # Likewise for a timeline.
            models.Index(
                fields=[
                    "lease",
                    "ended_at",
                    "task",
                    "started_at",
                    "waiting_since",
                    "result",
                    "shared",
                ],
                name="maintenance_run_lease",
            ),
            models.Index(fields=["ended_at"], name="maintenance_run_ended"),
            models.Index(fields=["call_id"], name="maintenance_run_call"),
        )


class PastStreak(Table):
    task = NameField()
    lease_set = ExactTextField()
    opened_at = models.FloatField()
    ended_at = models.FloatField()
    how = models.CharField(max_length=16)
    count = models.BigIntegerField()
    max_wait = models.FloatField()
    longest_wait = models.FloatField()  # the longest any of its work waited for a turn
    costs = models.TextField()

    class Meta(Table.Meta):
        indexes = (
            models.Index(fields=["task", "ended_at"], name="maintenance_streak_task"),
            models.Index(fields=["ended_at"], name="maintenance_streak_ended"),
        )


class DroppedTick(Table):
    """A tick that never ran."""

    task = NameField()
    dropped_at = models.FloatField(db_index=True)
    replaced = models.BooleanField()


class Action(Table):
    """Something an operator did."""

    done_at = models.FloatField(db_index=True)
    verb = models.CharField(max_length=16)
    scope = models.CharField(max_length=8)
    name = NameField()
    detail = ExactTextField()
    actor = NameField()
    reason = ExactTextField()
    ticket = models.CharField(max_length=32, null=True, db_index=True)  # of the admin's form

    class Meta(Table.Meta):
        verbose_name = "operator action"
