import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from maintenance import times
from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.calls import Call
from maintenance.rules.records import Scope
from maintenance.rules.states import RANK, Finding, State
from maintenance.status.current import LeaseStatus, Status, TaskStatus, read_status
from maintenance.status.diagnosis import describe_pause, heartbeat_at, summary, task_and_job
from maintenance.status.progress import progress_sentences
from maintenance.status.rates import RateUse
from maintenance.wording import duration, plural

from .base import Subcommand

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_MOST_LEASES = 100
_MOST_WAITERS = 3
_MOST_SHARED = 3
_MOST_JOBS = 50
_TASK_COLUMNS = (
    "TASK", "STATE", "FOR", "DEFERRED SINCE", "COUNT", "REASON", "BLOCKED BY", "LAST SUCCESS",
    "NEXT DUE",
)  # fmt: skip
_LEASE_COLUMNS = (
    "LEASE", "STATE", "SLOTS", "HOLDER", "FENCE", "HOST", "PID", "HELD FOR", "HEARTBEAT", "WAITING",
)  # fmt: skip
_RATE_COLUMNS = ("LEASE", "STARTS USED", "NEXT START", "WAITING FOR THE RATE")


class ShowStatus(Subcommand):
    """Show every task and lease, worst first.

    Needs no broker or worker. Exits 0 whatever the states are, and 3 if they cannot be read.
    For monitoring, use `check`.
    """

    name = "status"
    failure_code = 3

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--format", choices=["table", "json"], default="table")
        parser.add_argument(
            "--watch",
            nargs="?",
            const=2.0,
            type=times.positive_duration,
            metavar="INTERVAL",
            help="refresh until Ctrl-C (default: every 2s); JSON is then one object a line",
        )

    def handle(self, options: Namespace) -> None:
        if options.watch:
            with suppress(KeyboardInterrupt):
                self._watch(options.format, options.watch)
            return
        status = read_status()
        if options.format == "json":
            self.command.stdout.write(json.dumps(status.as_json(), indent=2))
        else:
            self._tables(status)
        if status.error:
            raise StoreUnavailableError(status.error)

    def _watch(self, format_: str, interval: float) -> None:
        while True:
            status = read_status()
            if format_ == "json":
                self.say(json.dumps(status.as_json()))
            else:
                if self.command.stdout.isatty():
                    self.command.stdout.write(_CLEAR_SCREEN, ending="")
                now = status.now
                self.say(times.local(now) if now else f"Cannot be read: {status.error}", "")
                self._tables(status)
                self.say("")
            time.sleep(interval)

    def _tables(self, status: Status) -> None:
        now = status.now or 0
        if status.tasks:
            self.table(_TASK_COLUMNS, (_task_row(task, now) for task in status.tasks))
        elif not status.error:
            self.say("No guarded task is known.")
        if jobs := [(task, found) for task in status.tasks for found in _named_troubles(task)]:
            self.say("")
            jobs.sort(key=lambda job: RANK[job[1].state])
            job_rows = ((task.name, task.job_name(found), summary(found)) for task, found in jobs)
            self.table(("TASK", "JOB", "STATE"), job_rows, limit=_MOST_JOBS)
        if status.leases:
            self.say("")
            rows = (row for lease in status.leases for row in _lease_rows(lease, now))
            self.table(_LEASE_COLUMNS, rows, limit=_MOST_LEASES)
        if rated := [(lease.name, lease.rate) for lease in status.leases if lease.rate]:
            self.say("")
            rate_rows = (_rate_row(name, use, now) for name, use in rated)
            self.table(_RATE_COLUMNS, rate_rows, limit=_MOST_LEASES)
        if notes := list(_notes(status, now)):
            self.say("", *notes)


def _task_row(task: TaskStatus, now: float) -> tuple[object, ...]:
    worst, streak = task.findings[0], task.facts.streak
    due = times.relative(task.next_due_at, now)
    lasting = worst.seconds is not None and worst.state != State.OK
    return (
        task.name,
        f"{task.state} (watched)" if task.facts.spec.watched else task.state,
        duration(worst.seconds or 0) if lasting else None,
        *(
            (times.ago(streak.since, now), streak.count, streak.reason, streak.blocked_by)
            if streak
            else (None,) * 4
        ),
        times.ago(task.facts.last_success_at, now),
        f"missed, {due}" if task.missed_schedules(now) else due,
    )


def _named_troubles(task: TaskStatus) -> list[Finding]:
    return [finding for finding in task.troubles() if task.job_name(finding)]


def _lease_rows(lease: LeaseStatus, now: float) -> Iterator[tuple[object, ...]]:
    """One row for each holder, but only for a few of the shared ones."""
    front = [task_and_job(waiter) for waiter in lease.waiters[:_MOST_WAITERS]]
    more = lease.waiting - len(front)
    waiting = ", ".join(
        [*front, f"+{more:,}" if front else plural(more, "call")] if more else front
    )
    plain, sharing = len(lease.plain_holders), len(lease.shared_holders)
    slots = f"{plain}/{lease.slots}" + (f", {sharing:,} shared" if sharing else "")
    holders = [_holder_cells(call, now) for call in lease.first_holders(plain + _MOST_SHARED, now)]
    if unlisted := len(lease.holders) - len(holders):
        holders.append((f"+{unlisted:,} more", *(None,) * 5))
    for cells in holders or [(None,) * 6]:
        yield (lease.name, lease.state, slots, *cells, waiting)


def _rate_row(lease: str, use: RateUse, now: float) -> tuple[object, ...]:
    front = ", ".join(map(task_and_job, use.waiters[:_MOST_WAITERS]))
    more = " and others" if use.waiters[_MOST_WAITERS:] else ""
    return lease, str(use), times.relative(use.frees_at, now) or "now", front + more


def _holder_cells(holder: Call, now: float) -> tuple[object, ...]:
    held_for = duration(now - holder.hold.started_at)
    heartbeat = times.ago(heartbeat_at(holder), now)
    hold = holder.hold
    return task_and_job(holder), hold.fence, hold.host, hold.pid, held_for, heartbeat


def _notes(status: Status, now: float) -> Iterator[str]:
    for pause in status.pauses:
        yield (f"{pause.name}: " if pause.scope == Scope.TASK else "") + describe_pause(pause, now)
    if status.refusal:
        yield f"No task can start: {status.refusal}."
    for task in status.tasks:
        for sentence in islice(progress_sentences(task.facts, now), _MOST_WAITERS):
            yield f"{task.name}: {sentence}"
        if expired := sum(wait.expired_ticks for wait in task.facts.waits):
            yield f"{task.name}: {plural(expired, 'tick')} expired without running."
        if task.state == State.UNKNOWN and status.sound:
            yield f"{task.name}: {task.findings[0].detail}"
