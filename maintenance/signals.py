"""Django signals. They are sent after the commit, and a receiver that raises breaks nothing."""

from django.dispatch import Signal

#: Sent with `outcome` for every deferral.
task_deferred = Signal()

#: Sent with `alert` when a job turns bad, gets worse or recovers: once, by one sweeping process.
task_alert = Signal()
