"""The Celery adapter: the task class, messages, results and the worker's hooks."""
