"""Times the stages of a call, from its message to its end, inside a site."""

import time
from collections import defaultdict

from benchmarks import by_hand, statements
from benchmarks.sites import require

#: What the next task body is to do.
_next_body = []


class Stopwatch:
    """Keeps the seconds and the statements of each lap, by the lap's name."""

    def __init__(self):
        self.tally = statements.Tally()
        self.laps = defaultdict(list)
        self.start()

    def start(self):
        self._statements, self._started = self.tally.count, time.perf_counter()

    def stop(self, name):
        seconds = time.perf_counter() - self._started
        self.laps[name].append((seconds, self.tally.count - self._statements))


def inside_body(number):
    _next_body.pop()()


def time_cycles(count):
    """Each cycle runs one waiting call and parks a new one, so the queue keeps its length."""
    watch = Stopwatch()

    def while_holding():
        newcomer = by_hand.receive("queued", 0)
        watch.start()
        by_hand.execute(newcomer)
        watch.stop("Defer")
        _run(watch, by_hand.receive("free", 0), "Acquire a free lease", "Release it")

    with by_hand.connection_kept(), statements.watching(watch.tally):
        for _ in range(count):
            woken = by_hand.request_for(by_hand.next_message())
            _run(watch, woken, "Acquire when woken", "Release and wake the next", while_holding)
    return dict(watch.laps)


def _run(watch, request, before_body, after_body, work=lambda: None):
    completed = []

    def body():
        watch.stop(before_body)
        work()
        completed.append(True)
        watch.start()

    _next_body.append(body)
    watch.start()
    by_hand.execute(request)
    watch.stop(after_body)
    require(completed, f"A call of {request.name!r} did not run to its end.")
