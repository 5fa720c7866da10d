"""Live state: who holds, who waits, and what is paused."""

from django.db import models

from .base import ExactTextField, NameField, Table


class Lock(Table):
    """A row that decisions lock. `counter` is the last fence or sequence number given under it."""

    id = models.SmallIntegerField(primary_key=True)
    counter = models.BigIntegerField()


class Installation(Table):
    """One row that says which physical table it was written to, so that a restore shows."""

    id = models.SmallIntegerField(primary_key=True)
    table_identity = NameField()
    seen_at = models.FloatField()


class Call(Table):
    """The stored form of `rules.calls.Call`. NULL means that a field does not apply."""

    id = models.CharField(primary_key=True, max_length=48)
    task = NameField()
    kind = models.CharField(max_length=8)
    options = models.TextField()
    lease_set = ExactTextField()
    shared = models.TextField()
    token = models.CharField(max_length=32)
    has_message = models.BooleanField()
    expires_at = models.FloatField(null=True)
    yielded = models.BooleanField()
    due_at = models.FloatField(null=True)
    arrived_at = models.FloatField()
    failure = NameField()
    share = models.FloatField(null=True)
    newcomer = models.BooleanField()

    # Job
    job_id = models.CharField(max_length=32)
    job_kind = models.CharField(max_length=16)
    job_name = NameField()

    # Origin
    task_id = NameField()
    app = NameField()
    queue = NameField()
    schedule = NameField()
    twin = models.CharField(max_length=32)
    priority = models.SmallIntegerField()

    # Nesting
    outer_leases = models.TextField()
    own_pauses = models.TextField()

    # Wait
    deferred_since = models.FloatField(null=True)
    waiting_since = models.FloatField(null=True)

    # Progress
    done = models.FloatField(null=True)
    total = models.FloatField(null=True)
    reported_at = models.FloatField(null=True)
    first_done = models.FloatField(null=True)
    first_reported_at = models.FloatField(null=True)

    # Wake
    wake_at = models.FloatField(null=True)
    wakes = models.IntegerField()
    grant_seconds = models.FloatField()
    rate_gap_seconds = models.FloatField()
    quiet_until = models.FloatField(null=True)

    # The stage, and the fields of each in `rules.stages`
    stage = models.CharField(max_length=16)
    joined_at = models.FloatField(null=True)
    sequence = models.BigIntegerField(null=True)
    backlog = models.CharField(max_length=32, null=True)
    position = models.FloatField(null=True)
    job_backlog = models.CharField(max_length=32, null=True)
    rated_leases = models.TextField(null=True)
    throttled_until = models.FloatField(null=True)
    granted_until = models.FloatField(null=True)
    asleep_until = models.FloatField(null=True)
    suspended_until = models.FloatField(null=True)
    reason = NameField(max_length=255, null=True)
    cause = NameField(max_length=255, null=True)
    fence = models.BigIntegerField(null=True)
    host = NameField(null=True)
    pid = models.IntegerField(null=True)
    worker = models.CharField(max_length=32, null=True)
    started_at = models.FloatField(null=True)
    held_until = models.FloatField(null=True)
    checkpoint_at = models.FloatField(null=True)
    rerun = models.BooleanField(null=True)
    has_standby = models.BooleanField(null=True)
    from_backup = models.BooleanField(null=True)
    cancelled = models.BooleanField(null=True)

    class Meta(Table.Meta):
        indexes = (
            models.Index(fields=["task", "deferred_since"], name="maintenance_call_task"),
            models.Index(
                fields=["backlog", "position", "sequence"], name="maintenance_call_backlog"
            ),
            models.Index(fields=["job_backlog"], name="maintenance_call_job_backlog"),
            models.Index(fields=["twin"], name="maintenance_call_twin"),
            models.Index(fields=["due_at"], name="maintenance_call_due"),
            models.Index(fields=["wake_at"], name="maintenance_call_wake"),
        )


class Lease(Call):
    """Gives leases an entry in the admin. It is never queried."""

    class Meta:
        proxy = True
        default_permissions = ()


class Claim(Table):
    """One call's hold on, grant of or place in the queue for one lease."""

    pk = models.CompositePrimaryKey("lease", "held_shared", "call_id")
    lease = NameField()
    held_shared = models.BooleanField()
    call_id = models.CharField(max_length=48)


class StartLog(Table):
    """The stored form of `rules.rates.StartLog`."""

    lease = NameField(primary_key=True)
    entries = models.TextField()
    matters_until = models.FloatField()


class Message(Table):
    """A parked call's message, as its sender published it."""

    call_id = models.CharField(primary_key=True, max_length=48)
    content_type = NameField()
    content_encoding = NameField()
    body = models.BinaryField()
    metadata = models.TextField()  # headers, properties and routing; empty in format 1


class Cursor(Table):
    """A call's last checkpoint, shared with its retries."""

    cursor_key = models.CharField(primary_key=True, max_length=32)
    value = ExactTextField()
    stored_at = models.FloatField()


class Pause(Table):
    """Kept after its end, because time paused does not count towards starvation."""

    scope = models.CharField(max_length=8)
    name = NameField()
    starts_at = models.FloatField()
    ends_at = models.FloatField(db_index=True)
    reason = ExactTextField()
    actor = NameField()
    token = models.CharField(max_length=32)
