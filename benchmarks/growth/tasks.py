from benchmarks import guards
from benchmarks.bodies import empty
from benchmarks.growth.stopwatch import inside_body
from benchmarks.seeding import SHARED_LEASE

guards.lease("drained", empty, SHARED_LEASE)
guards.lease("queued", inside_body, SHARED_LEASE)
guards.lease("free", inside_body, "free")
