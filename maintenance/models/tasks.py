"""What is known about each task between its runs."""

from django.db import models

from .base import NameField, Table


class Task(Table):
    """A guarded task or a `hold()` name, with the options that status needs to know."""

    name = NameField(primary_key=True)
    spec = models.TextField()
    first_seen_at = models.FloatField()
    last_success_at = models.FloatField(null=True)

    class Meta(Table.Meta):
        verbose_name = "guarded task"
        default_permissions = ("view",)
        permissions = (
            ("run_task", "Can run a guarded task now"),
            ("pause_task", "Can pause tasks and leases"),
            ("resume_task", "Can resume tasks and leases"),
            ("release_lease", "Can release a lease by force"),
            ("forget_task", "Can forget a task"),
            ("clear_alarm", "Can clear the alarms of jobs"),
            ("cancel_call", "Can stop or drop a call"),
        )

    def __str__(self) -> str:
        return str(self.name)


class Deferral(Table):
    """A task's streak: its deferrals since it last succeeded."""

    task_name = NameField(unique=True)
    deferred_since = models.DateTimeField()
    deferred_at = models.DateTimeField()
    count = models.BigIntegerField()
    reason = NameField()
    blocked_by = NameField(blank=True)

    # The fields below are not public. The two datetimes above are copies of `since` and `latest`:
    # without USE_TZ they are ambiguous for an hour each autumn, so the rules never read them.
    since = models.FloatField()
    latest = models.FloatField()
    opened_at = models.FloatField()
    lease_set = models.TextField()
    max_wait = models.FloatField()
    waiting = models.IntegerField()
    longest_wait = models.FloatField()
    costs = models.TextField()
    charged_from = models.FloatField(null=True)
    shares = models.TextField(default="[{}, {}]")

    class Meta(Table.Meta):
        verbose_name = "streak"

    def __str__(self) -> str:
        return str(self.task_name)


class JobState(Table):
    """The stored form of `rules.records.JobState`."""

    id = models.CharField(primary_key=True, max_length=32)
    kind = models.CharField(max_length=16)
    name = NameField()
    task = NameField()
    lease_set = models.TextField()
    seen_at = models.FloatField(default=0)
    succeeded_at = models.FloatField(null=True)
    failed_at = models.FloatField(null=True)
    failure = NameField()
    retrying_since = models.FloatField(null=True)
    refused_since = models.FloatField(null=True)

    class Meta(Table.Meta):
        verbose_name = "job in trouble"
        verbose_name_plural = "jobs in trouble"
        indexes = (
            models.Index(fields=["task", "refused_since"], name="maintenance_jobstate_task"),
            models.Index(fields=["task", "kind"], name="maintenance_jobstate_kind"),
        )


class ScheduleState(Table):
    """The stored form of `rules.schedules.ScheduleState`."""

    name = NameField(primary_key=True)
    task = NameField()
    timing = models.TextField(null=True)
    one_off = models.BooleanField(default=False)
    row_id = models.BigIntegerField(null=True)
    call_digest = models.CharField(max_length=32, default="")
    route_digest = models.CharField(max_length=32, default="")
    watched_since = models.FloatField(null=True)
    off_at = models.FloatField(null=True)
    job_id = models.CharField(max_length=32, default="")
    job_kind = models.CharField(max_length=16, default="")
    job_name = NameField(default="")
    arrived_at = models.FloatField(null=True)
    settled_at = models.FloatField(null=True)
    first_due_at = models.FloatField(null=True)
    due_by = models.FloatField(null=True)

    class Meta(Table.Meta):
        indexes = (models.Index(fields=["job_id"], name="maintenance_schedule_job"),)


class UnguardedTask(Table):
    """A task that a worker has, with no guard. Only `WATCH` follows its schedules."""

    name = NameField(primary_key=True)

    class Meta(Table.Meta):
        verbose_name = "unguarded schedule"  # what its page in the admin lists


class PeriodicStep(Table):
    """Work that one sweeper does for all. Whoever moves `due_at` on has won it."""

    name = models.CharField(primary_key=True, max_length=32)
    due_at = models.FloatField()
