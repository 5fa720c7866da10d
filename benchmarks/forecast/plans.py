"""Random sites: their leases, and each job's period, hold and options."""

import random
from typing import NamedTuple

#: A run takes its job's usual time, more or less this part of it.
JITTER = 0.2
CHECKPOINT_SECONDS = 0.5


class Job(NamedTuple):
    name: str
    leases: tuple[str, ...]
    shared: bool
    every: float
    first_in: float
    seconds: float
    max_wait: float
    time_slice: float | None  # None if it makes no checkpoints


class Plan(NamedTuple):
    slots: dict[str, int]
    jobs: list[Job]


def plan(seed):
    """Three to six jobs on one or two leases, asking for 50% to 110% of the first one's time."""
    choose = random.Random(seed)
    main, second = f"site{seed}-a", f"site{seed}-b"
    slots = {main: choose.choice([1, 1, 1, 2]), second: 1}
    weights = [choose.uniform(1, 4) for _ in range(choose.randint(3, 6))]
    load = choose.uniform(0.5, 1.1) * slots[main]
    jobs = []
    for number, weight in enumerate(weights):
        every = choose.uniform(6, 30)
        jobs.append(
            Job(
                name=f"site{seed}.job{number}",
                leases=choose.choice([(main,), (main,), (main,), (main, second), (second,)]),
                shared=choose.random() < 0.15,
                every=every,
                first_in=choose.uniform(0, every),
                seconds=min(every * load * weight / sum(weights), 8),
                max_wait=choose.choice([3, 6, 12]),
                time_slice=choose.choice([None, None, None, 1]),
            )
        )
    return Plan(slots, jobs)
