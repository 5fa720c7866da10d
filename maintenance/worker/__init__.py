"""The Celery adapter: the task base class, its gate, and the worker's sweeper."""
