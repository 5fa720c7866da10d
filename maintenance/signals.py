"""Django signals. They are sent after the commit, and a receiver that raises breaks nothing."""

from django.dispatch import Signal

#: Sent with `outcome` for every deferral.
task_deferred = Signal()
