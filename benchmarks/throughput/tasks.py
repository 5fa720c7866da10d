from django.conf import settings

from benchmarks.bodies import empty

# A lock of its own for each call, so that every one of them is free.
settings.CONTENDER.task("empty", empty, "lock-{number}")
