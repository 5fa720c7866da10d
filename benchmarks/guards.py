"""Every contender's way to put a lock around a task, each as its own documentation has it.

A guard takes a task's name, its body and the lock's name, which may be a template of the body's
keyword arguments. Each imports its library itself, so that a site loads no other contender's.
"""

import functools

from celery import Task, current_task, shared_task
from django.conf import settings
from django.core.cache import cache

RETRY_SECONDS = 1
_LOCK_SECONDS = 3600


def unguarded(name, body, lock):
    return shared_task(body, name=name)


def lease(name, body, lock, **options):
    from maintenance import LeasedTask

    return shared_task(body, name=name, base=LeasedTask, lease=lock, **options)


def skip_if_held(name, body, lock):
    """Celery's cookbook recipe, "Ensuring a task is only executed one at a time"."""
    return shared_task(_under_cache_lock(body, lock, refused=lambda: None), name=name)


def retry_until_free(name, body, lock):
    def retry():
        raise current_task.retry(countdown=RETRY_SECONDS)

    return shared_task(_under_cache_lock(body, lock, refused=retry), name=name, max_retries=None)


def advisory_lock(name, body, lock, **options):
    import pglock

    @functools.wraps(body)
    def run(**kwargs):
        with pglock.advisory(lock.format(**kwargs)):
            body(**kwargs)

    return shared_task(run, name=name, **options)


def once_per_call(name, body, lock):
    return shared_task(body, name=name, base=_queue_once())


def once_per_lock(name, body, lock):
    return shared_task(body, name=name, base=_queue_once(shared_key=lock))


def once_and_advisory_lock(name, body, lock):
    return advisory_lock(name, body, lock, base=_queue_once())


def procrastinate_job(name, body, lock, **options):
    from benchmarks.procrastinate_app import app

    job = app.task(name=name, lock=lock, queueing_lock=name, **options)(body)

    class Deferring(Task):
        """Lets beat be the clock: Procrastinate's own cannot tick twice a second."""

        def apply_async(self, *args, **kwargs):
            from benchmarks.procrastinate_app import defer_unless_queued

            defer_unless_queued(job)

    return shared_task(body, name=name, base=Deferring)


def _under_cache_lock(body, lock, refused):
    @functools.wraps(body)
    def run():
        if not cache.add(lock, "held", _LOCK_SECONDS):
            refused()
            return
        try:
            body()
        finally:
            cache.delete(lock)

    return run


def _queue_once(shared_key=None):
    from celery_once import QueueOnce

    class Once(QueueOnce):
        once = {"graceful": True}
        once_config = {
            "backend": "celery_once.backends.Redis",
            "settings": {"url": settings.CELERY_BROKER_URL, "default_timeout": _LOCK_SECONDS},
        }

        def get_key(self, args=None, kwargs=None):
            # Under the site's prefix, so that the key is removed with the site.
            prefix = settings.CELERY_BROKER_TRANSPORT_OPTIONS["global_keyprefix"]
            return prefix + (shared_key or super().get_key(args, kwargs))

    return Once
