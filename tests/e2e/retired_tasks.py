"""A task that only the worker from before a deploy has."""

from tests.e2e.tasks import guarded


@guarded()
def retired():
    return "ran"
