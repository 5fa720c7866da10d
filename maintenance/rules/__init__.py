"""Who goes next, and what state a task is in. No Django, no Celery, no clock, no I/O."""
