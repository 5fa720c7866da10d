from benchmarks import guards
from benchmarks.bodies import empty
from benchmarks.fairness.crowds import TASKS, inside_body
from benchmarks.seeding import SHARED_LEASE
from maintenance import shared

for name in TASKS:
    guards.lease(name, inside_body, SHARED_LEASE)
guards.lease("keyed", inside_body, SHARED_LEASE, key="{number}")
guards.lease("sharing", empty, shared(SHARED_LEASE))
