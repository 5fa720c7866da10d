"""The schedules whose tasks take no lease, and which of them ran at the same time."""

from typing import NamedTuple

from django.db.models import F

from maintenance.beat import entries, periodic_tasks
from maintenance.beat.calls import unseen_tasks
from maintenance.models import Run, ScheduleState
from maintenance.rules.overlaps import Overlap, Span, overlaps
from maintenance.rules.schedules import Schedule

from .current import Status, TaskStatus

_WEEK = 7 * 86400
_MOST_READ = 10_000
_MOST_SEARCHED = 250_000
_LONG_SECONDS = 1


class Partner(NamedTuple):
    task: str
    name: str  # of its schedule or job, if it has one
    itself: bool
    overlap: Overlap


class Unguarded(NamedTuple):
    schedule: Schedule
    task: TaskStatus | None  # None if it is not watched either
    job_id: str
    seconds: float  # beside other runs, added up over those


class Survey:
    """`since` is when the runs that were looked at begin."""

    def __init__(self, status: Status) -> None:
        watched = {task.name: task for task in status.tasks if task.facts.spec.watched}
        self.since, spans, self._names = _runs(watched, status.now or 0)
        self._overlaps = overlaps(spans)
        unseen = unseen_tasks()
        rows = periodic_tasks.read() if unseen and periodic_tasks.installed() else []
        schedules = [s for s in (*rows, *entries.read(unseen, rows)) if s.task in unseen]
        schedules += (
            s for t in watched.values() if t.name not in unseen for s in t.facts.schedules
        )
        jobs = dict(ScheduleState.objects.values_list("name", "job_id"))
        self.rows = []
        for schedule in (schedule for schedule in schedules if schedule.enabled):
            job = jobs.get(schedule.name, "")
            task = None if schedule.task in unseen else watched[schedule.task]
            seconds = sum(overlap.seconds for overlap in self._overlaps.get(job, {}).values())
            self.rows.append(Unguarded(schedule, task, job, seconds))
        self.rows.sort(key=lambda row: (-row.seconds, row.schedule.name))

    def partners(self, row: Unguarded) -> list[Partner]:
        """Longest overlap first."""
        found = self._overlaps.get(row.job_id, {}).items()
        partners = (Partner(*self._names[job], job == row.job_id, each) for job, each in found)
        return sorted(partners, key=lambda partner: -partner.overlap.seconds)


def _runs(
    tasks: dict[str, TaskStatus], now: float
) -> tuple[float, list[Span], dict[str, tuple[str, str]]]:
    """The latest runs, and further back the long ones, which a busy schedule would crowd out."""
    latest_first = Run.objects.filter(lease="", ended_at__gt=now - _WEEK).order_by("-ended_at")
    beyond = latest_first.values_list("ended_at", flat=True)[_MOST_SEARCHED : _MOST_SEARCHED + 1]
    since = max([now - _WEEK, *beyond])
    runs = latest_first.filter(ended_at__gt=since).values_list(
        "started_at", "ended_at", "job_id", "task", "job_name"
    )
    rows = list(runs[:_MOST_READ])
    if len(rows) == _MOST_READ:
        earlier = runs.filter(
            ended_at__lt=rows[-1][1], started_at__lte=F("ended_at") - _LONG_SECONDS
        )
        rows += earlier[:_MOST_READ]
        since = rows[-1][1] if len(rows) == 2 * _MOST_READ else since
    for task in tasks.values():
        live = (call for call in task.facts.holds if not call.hold_expired(now))
        rows += ((c.hold.started_at, now, c.job.id, c.task, c.job.name) for c in live)
    rows = [row for row in rows if row[3] in tasks]
    return since, [Span(*row[:3]) for row in rows], {row[2]: row[3:] for row in reversed(rows)}
