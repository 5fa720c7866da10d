from benchmarks import guards
from benchmarks.bodies import empty
from benchmarks.surfaces.forecasts import LEASE_OF

for name, lease in LEASE_OF.items():
    guards.lease(name, empty, lease)
