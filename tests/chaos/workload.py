"""What a run sends. Both the tasks and the checker go by these figures."""

from typing import NamedTuple

#: A process frozen in a transaction can hold up another's renewal for three seconds.
LEASE_TTL = 5
SLOTS = {"io": 3, "disk-*": 2, "reports": 2}
#: Starts a second.
RATES = {"api": 8}
TENANTS = 400
DISKS = 4
#: A tenant sends so many calls in a row on average, which makes most of them wait.
BURST = 40
PRIORITIES = (None, None, 0, 3, 9)
MEAN_SECONDS = 0.004

#: Tasks that beat sends, and the seconds between the ticks of each schedule.
TICKS = {"backup": 1.4, "reindex": 0.8}
#: Each of those has a schedule, and so a job, for each of these tenants.
SCHEDULED_TENANTS = (0, 1)
#: Tasks that Celery delivers again after their process has died.
ACKS_LATE = {"export", "migrate"}
#: Tasks whose Celery state is not stored, which parks them by a shorter path.
IGNORE_RESULT = {"refresh"}
#: The task that takes no lease.
WATCHED = "ping"
#: Tasks that the run sends, and their shares of the calls.
SHARES = {
    "refresh": 44,
    "export": 24,
    "ingest": 10,
    "summarize": 10,
    "transfer": 3,
    "download": 3,
    "fetch": 3,
    "query": 3,
    "dump": 0.2,
    WATCHED: 2,
    "archive": 2,
    "flaky": 1,
    "broken": 0.5,
    "hesitant": 0.5,
    "perishable": 0.5,
    "sync": 0.15,
    "migrate": 0.15,
}
#: Its window is shut every other minute, which only a long run has time for.
LONG_RUN_SHARES = {"nightly": 0.3}
LONG_RUN = 10_000


class Order(NamedTuple):
    """One call to send."""

    id: str
    task: str
    kwargs: dict
    expires: float | None = None
    revoke: bool = False
    priority: int | None = None


def shares_for(count):
    return SHARES | (LONG_RUN_SHARES if count >= LONG_RUN else {})


def orders(random, count):
    tenant, shares = 0, shares_for(count)
    for number, task in enumerate(random.choices(list(shares), shares.values(), k=count)):
        if random.random() < 1 / BURST:
            tenant = random.randrange(TENANTS)
        kwargs = {
            "tenant": tenant,
            "other": random.randrange(TENANTS),
            "disk": random.randrange(DISKS),
            "seconds": random.expovariate(1 / MEAN_SECONDS),
        }
        expires = random.uniform(0.5, 3) if task == "perishable" else None
        revoke = task == "archive" and random.random() < 0.05
        yield Order(f"call-{number}", task, kwargs, expires, revoke, random.choice(PRIORITIES))


def slots_of(lease):
    kind, dash, _ = lease.partition("-")
    return SLOTS.get(f"{kind}-*" if dash else lease, 1)
