"""One task: why it is in its state, its place in the queue, and its history."""

from math import inf

from django.http import Http404, HttpRequest, HttpResponse

from maintenance.forecast.ahead import Ahead
from maintenance.models import Action, PastStreak, Run
from maintenance.rules.calls import Call
from maintenance.rules.records import Result, Scope
from maintenance.status.bad_jobs import bad_jobs
from maintenance.status.current import Status, TaskStatus
from maintenance.status.diagnosis import diagnose
from maintenance.status.queues import places_of
from maintenance.wording import label

from . import task_history
from .base import StatusAdmin, name_in
from .listing import wanted
from .log import latest_actions
from .overview import leases_of

_MOST_JOBS = 10
_MOST_LEASES = 10


def task_page(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    name = name_in(request)
    task = status.task(name)
    within = task_history.range_in(request, status.now or 0)
    runs = task_history.runs(request, name)
    streaks = task_history.past_streaks(request, name, within)
    actions = latest_actions(Action.objects.filter(scope=str(Scope.TASK), name=name))
    # A forgotten task keeps its history, and other pages link to it.
    if not (
        task or actions or any(m.objects.filter(task=name).exists() for m in (Run, PastStreak))
    ):
        raise Http404("No guarded task has this name.")
    jobs, job_id = bad_jobs([task] if task else []), wanted(request, "job")
    job = task.jobs().get(job_id) if task and job_id else None
    subject = (job.status if job else None) if job_id else task
    holds, queued = _holds(task), places_of(status, name, status.leases)
    places = sorted(queued, key=lambda place: place.waiter.call.deadline)[:_MOST_LEASES]
    shown = [job_id, *(place.waiter.call.job.id for place in places)]
    ahead = task and Ahead.of_task(status, task, shown)
    expected = ahead.sentences(subject) if ahead and subject else []
    return admin.render(
        request,
        status,
        "task",
        title=label(name),
        name=name,
        task=task,
        job_id=job_id,
        subject=subject,
        diagnosis=subject and diagnose(status, subject, other_jobs=False, expected=expected),
        ahead=ahead,
        jobs=jobs[:_MOST_JOBS],
        job_count=len(jobs),
        schedules=task and sorted(task.facts.schedules, key=lambda s: s.due_at or inf),
        within=within,
        results=list(map(str, Result)),
        pause=next((p for p in status.pauses if p.is_of(Scope.TASK, name)), None),
        leases=task and leases_of(task)[:_MOST_LEASES],
        holds=holds[:_MOST_LEASES],
        unlisted_holds=len(holds[_MOST_LEASES:]),
        places=places,
        costs=task_history.costs(status, name, within),
        streaks=streaks,
        runs=runs,
        actions=actions,
    )


def _holds(task: TaskStatus | None) -> list[tuple[str, Call]]:
    holds = sorted(task.facts.holds if task else (), key=lambda call: call.hold.started_at)
    return [(lease, call) for call in holds for lease in call.leases]
