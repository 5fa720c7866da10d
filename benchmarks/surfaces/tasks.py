from django.conf import settings

from benchmarks import guards
from benchmarks.bodies import empty
from benchmarks.seeding import SHARED_LEASE
from benchmarks.surfaces.population import task_names

sharing, others = task_names(settings.TASK_COUNT)
for name in sharing:
    guards.lease(name, empty, SHARED_LEASE)
for name in others:
    guards.lease(name, empty, name)
