"""Fills a site's queue before its worker starts, so that publishing is never timed."""

from celery import current_app

_BATCH = 2000


def prefill(site, task, numbers):
    """Queue one call of `task` for each of `numbers`, a range."""
    for start in range(0, len(numbers), _BATCH):
        site.call(publish, task, numbers[start : start + _BATCH])


def publish(task, numbers):
    with current_app.producer_or_acquire() as producer:
        for number in numbers:
            current_app.tasks[task].apply_async(kwargs={"number": number}, producer=producer)
