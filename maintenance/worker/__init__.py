"""The Celery adapter: the task base class, and the gate that each message passes."""
