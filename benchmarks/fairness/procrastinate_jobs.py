"""Procrastinate has one lock a job, so its worker's concurrency stands in for the slots."""

from benchmarks import procrastinate_app
from benchmarks.fairness.work import IO_SLOTS, work

job = procrastinate_app.app.task(name="work")(work)


def serve(task):
    procrastinate_app.create_tables()
    print("Serving.")
    # With no idle slot it looks for the next job at once, instead of at its next poll.
    procrastinate_app.work(concurrency=IO_SLOTS if task == "io" else 1)


def send(task, call):
    procrastinate_app.opened()
    job.configure(lock=call["tenant"] if task == "io" else "one").defer(**call)
