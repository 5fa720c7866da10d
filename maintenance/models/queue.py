"""Live state: who holds, who waits, and what is paused."""

from django.db import models

from .base import ExactTextField, NameField, Table


class Lock(Table):
    """A row that decisions lock. `turn` is the last fence or queue position given out under it."""

    id = models.SmallIntegerField(primary_key=True)
    turn = models.BigIntegerField()


class Call(Table):
    """The stored form of `rules.records.Call`, which explains the fields."""

    id = models.CharField(primary_key=True, max_length=48)
    task = NameField()
    lease_set = ExactTextField()
    max_wait = models.FloatField()
    max_hold = models.FloatField()
    lease_ttl = models.FloatField()
    start_window = models.TextField(null=True)
    outer_leases = models.TextField(null=True)
    kind = models.CharField(max_length=8, null=True)

    task_id = NameField(null=True)
    app = NameField(null=True)
    queue = NameField(null=True)
    schedule = NameField(null=True)
    twin = models.CharField(max_length=32, null=True)
    has_message = models.BooleanField(null=True)
    unobserved = models.BooleanField(null=True)
    expires_at = models.FloatField(null=True)

    stage = models.CharField(max_length=8)
    lane = models.CharField(max_length=32, null=True)
    turn = models.BigIntegerField(null=True)
    joined_at = models.FloatField(null=True)
    not_before = models.FloatField(null=True)
    due_at = models.FloatField(null=True)
    reason = NameField(max_length=255, null=True)
    deferred_since = models.FloatField(null=True)
    waiting_since = models.FloatField(null=True)
    yielded = models.BooleanField(null=True)

    grant_seconds = models.FloatField(null=True)
    wakes = models.IntegerField(null=True)
    wake_at = models.FloatField(null=True)
    quiet_until = models.FloatField(null=True)

    token = models.CharField(max_length=32, null=True)
    host = NameField(null=True)
    pid = models.IntegerField(null=True)
    worker = models.CharField(max_length=32, null=True)
    started_at = models.FloatField(null=True)
    checkpoint_at = models.FloatField(null=True)
    held_until = models.FloatField(null=True)
    rerun = models.BooleanField(null=True)
    has_standby = models.BooleanField(null=True)

    class Meta(Table.Meta):
        indexes = (
            models.Index(fields=["task", "deferred_since"], name="maintenance_call_task"),
            models.Index(fields=["lane", "turn"], name="maintenance_call_lane"),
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

    pk = models.CompositePrimaryKey("lease", "call_id")
    lease = NameField()
    call_id = models.CharField(max_length=48)


class Message(Table):
    """A parked call's arguments and options, in the serializer they arrived in."""

    call_id = models.CharField(primary_key=True, max_length=48)
    serializer = NameField()
    content_type = NameField()
    content_encoding = NameField()
    body = models.BinaryField()


class Cursor(Table):
    job = models.CharField(primary_key=True, max_length=32)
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
