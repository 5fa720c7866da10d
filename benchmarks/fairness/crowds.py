"""What a decision costs when many tasks, or many jobs of one task, wait for its lease."""

import time
from contextlib import ExitStack
from statistics import median

from benchmarks import by_hand
from benchmarks.figures import interleaved
from benchmarks.seeding import SHARED_LEASE, analyze
from benchmarks.sites import new_site, require

TASKS = [f"task-{number}" for number in range(200)]
_BATCH = 500
_bodies = []


def decisions(options):
    jobs = 200 if options.quick else 10_000 if options.large else 2000
    crowds = {
        "one": [("task-0", 0)] * len(TASKS),
        f"{len(TASKS)} different tasks": [(task, 0) for task in TASKS],
        f"{jobs:,} jobs of one task": [("keyed", number) for number in range(jobs)],
    }
    times = {name: [] for name in crowds}
    with ExitStack() as stack:
        sites = {
            n: stack.enter_context(new_site("benchmarks.fairness.crowd_tasks")) for n in crowds
        }
        for name, site in sites.items():
            site.call(by_hand.take, SHARED_LEASE)
            for start in range(0, len(crowds[name]), _BATCH):
                site.call(park, crowds[name][start : start + _BATCH])
            site.call(analyze)
        for site in sites.values():
            site.call(by_hand.give_back, SHARED_LEASE)
        for name in interleaved([*sites], 2 if options.quick else 4):
            times[name] += sites[name].call(time_turns, 15)
    one = median(times.pop("one"))
    return {
        (f"A decision with {name} waiting, against one task", "x"): median(own) / one
        for name, own in times.items()
    }


def park(calls):
    with by_hand.connection_kept():
        for task, number in calls:
            by_hand.execute(by_hand.receive(task, number))


def inside_body(number):
    _bodies.pop()(number)


def time_turns(count):
    """Each turn starts a woken call, parks one like it and releases, leaving the same crowd."""
    with by_hand.connection_kept():
        return [_turn(by_hand.request_for(by_hand.next_message())) for _ in range(count)]


def _turn(woken):
    sending = []

    def body(number):
        started = time.perf_counter()
        successor = by_hand.receive(woken.name, number)
        sending.append(time.perf_counter() - started)
        by_hand.execute(successor)

    _bodies.append(body)
    started = time.perf_counter()
    by_hand.execute(woken)
    require(sending, f"A woken call of {woken.name!r} did not run.")
    return time.perf_counter() - started - sending[0]
