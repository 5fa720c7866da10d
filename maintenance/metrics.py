"""A Prometheus endpoint. It needs the `metrics` extra, and a line in the project's URLconf."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.crypto import constant_time_compare
from django.views import View
from django.views.decorators.cache import never_cache
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from .conf import config
from .rules.progress import Progress
from .rules.states import RANK, State
from .status.current import LeaseStatus, Status, TaskStatus, read_status

__all__ = ["MetricsView"]

#: Names that come from a call's arguments have no bound, so they share this label.
_OTHER_LEASES = "(other)"
#: Names given to `hold()` have no bound either. Only the worst get a label of their own.
_MOST_HOLD_NAMES = 100
_MOST_JOBS = 20


class MetricsView(View):
    """Answers a request that has `token` as its bearer token, or whose user has `permission`."""

    token: str | None = None
    permission: str | None = None

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        view = login_not_required(never_cache(super().as_view(**initkwargs)))
        # With ATOMIC_REQUESTS, a database that is down would be an error page, not an answer.
        for alias in connections:
            view = transaction.non_atomic_requests(using=alias)(view)
        return view

    def get(self, request: HttpRequest) -> HttpResponse:
        if not self._admits(request):
            return HttpResponse("Forbidden\n", status=403, content_type="text/plain")
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return HttpResponse(encode(_Gauges(read_status())), content_type=content_type)

    def _admits(self, request: HttpRequest) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if self.token and scheme.lower() == "bearer" and constant_time_compare(token, self.token):
            return True
        return bool(self.permission and request.user.has_perm(self.permission))


def _longest_wait(task: TaskStatus) -> float:
    waits = (State.STARVED, State.PAUSED, State.WAITING)
    return max((f.seconds or 0 for f in task.findings if f.state in waits), default=0)


def _of_calls(
    combine: Callable[[list[float]], float], value_of: Callable[[Progress], float | None]
) -> Callable[[TaskStatus], float | None]:
    """One figure for all of a task's calls, since a label for each would have no bound."""

    def value(task: TaskStatus) -> float | None:
        calls = (*task.facts.holds, *task.facts.part_done)
        values = (value_of(call.progress) for call in calls if call.progress)
        known = [value for value in values if value is not None]
        return combine(known) if known else None

    return value


#: By name: the help text, and the value if it has one.
_TASK_GAUGES: dict[str, tuple[str, Callable[[TaskStatus], float | None]]] = {
    "wait_seconds": ("How long its oldest work has waited.", _longest_wait),
    "max_wait_seconds": ("Its max_wait.", lambda task: task.facts.spec.options.max_wait),
    "watched": ("1 if it takes no lease.", lambda task: int(task.facts.spec.watched) or None),
    "waiting_calls": ("Calls that wait.", lambda task: sum(w.calls for w in task.facts.waits)),
    "expired_ticks": (
        "Ticks that expired while they waited.",
        lambda task: sum(wait.expired_ticks for wait in task.facts.waits),
    ),
    "streak_deferrals": (
        "Deferrals since it last succeeded.",
        lambda task: task.facts.streak.count if task.facts.streak else 0,
    ),
    "last_success_timestamp_seconds": (
        "When it last succeeded.",
        lambda task: task.facts.last_success_at,
    ),
    "next_due_timestamp_seconds": ("When its next tick is owed.", lambda task: task.next_due_at),
    "progress_ratio": (
        "How far its least advanced call has come, from 0 to 1.",
        _of_calls(min, lambda progress: progress.fraction),
    ),
    "progress_per_second": (
        "Units that its calls get done each second.",
        _of_calls(sum, lambda progress: progress.rate),
    ),
    "expected_end_timestamp_seconds": (
        "When the last of its calls that have begun should end.",
        _of_calls(max, lambda progress: progress.expected_end),
    ),
}


class _Gauges(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status
        hold_names = [task for task in status.tasks if task.facts.spec.app is None]
        unlisted = {task.name for task in hold_names[_MOST_HOLD_NAMES:]}
        self._tasks = [task for task in status.tasks if task.name not in unlisted]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status
        readable = "1 if the status can be read from the database."
        yield GaugeMetricFamily("maintenance_status_readable", readable, int(not status.error))
        scale = "0 fine, 1 warning, 2 critical, 3 unknown."
        yield GaugeMetricFamily("maintenance_severity", f"The worst: {scale}", status.severity)
        counts = Counter(task.state for task in status.tasks)
        yield _gauge("tasks", "Tasks in each state.", ["state"], {(s,): counts[s] for s in State})
        states = {(task.name, task.state): 1 for task in self._tasks}
        yield _gauge("task_state", "1, for its present state.", ["task", "state"], states)
        severities = {(task.name,): task.severity for task in self._tasks}
        yield _gauge("task_severity", scale, ["task"], severities)
        # What cannot be read is left out: a zero would say that nothing waits.
        if status.now is not None:
            for name, (text, value_of) in _TASK_GAUGES.items():
                values = {(task.name,): value_of(task) for task in self._tasks}
                yield _gauge(f"task_{name}", text, ["task"], values)
            yield from self._job_gauges()
            yield from self._lease_gauges(status.now)

    def _job_gauges(self) -> Iterator[GaugeMetricFamily]:
        troubles = [(task, finding) for task in self._tasks for finding in task.troubles()]
        counts = Counter((task.name, finding.state) for task, finding in troubles)
        yield _gauge("task_bad_jobs", "Its jobs in each bad state.", ["task", "state"], counts)
        # Not `job`, which is the label that Prometheus gives to the scrape.
        labels = ["task", "job_name", "state"]
        troubles.sort(key=lambda trouble: RANK[trouble[1].state])
        worst = {(t.name, t.job_name(f), f.state): 1 for t, f in troubles[:_MOST_JOBS]}
        yield _gauge("job_state", f"1, for each of the {_MOST_JOBS} worst jobs.", labels, worst)

    def _lease_gauges(self, now: float) -> Iterator[GaugeMetricFamily]:
        specs = (task.facts.spec for task in self._tasks if task.facts.spec.app is not None)
        named = {name for spec in specs if spec.fixed for name in spec.leases}
        named |= {*config().slots, *config().rates}
        groups = defaultdict[str, list[LeaseStatus]](list, {_OTHER_LEASES: []})
        for lease in self._status.leases:
            groups[lease.name if lease.name in named else _OTHER_LEASES].append(lease)

        holders, sharing, expired, ages, waiting = {}, {}, {}, {}, {}
        for name, leases in groups.items():
            holds = [holder for lease in leases for holder in lease.holders]
            live = [holder for holder in holds if not holder.hold_expired(now)]
            shared = (holder for lease in leases for holder in lease.shared_holders)
            sharing[name,] = sum(not holder.hold_expired(now) for holder in shared)
            holders[name,], expired[name,] = len(live) - sharing[name,], len(holds) - len(live)
            ages[name,] = max((now - holder.hold.started_at for holder in live), default=0)
            waiting[name,] = sum(lease.waiting for lease in leases)
        slots = {(name,): config().slots_of(name) for name in groups if name != _OTHER_LEASES}
        yield _gauge("lease_slots", "Runs that may hold it at once.", ["lease"], slots)
        yield _gauge("lease_holders", "Runs that hold a slot of it.", ["lease"], holders)
        yield _gauge("lease_shared_holders", "Runs that hold it shared.", ["lease"], sharing)
        yield _gauge("lease_expired_holds", "Holds that nobody has swept.", ["lease"], expired)
        yield _gauge("lease_hold_seconds", "The age of its oldest hold.", ["lease"], ages)
        yield _gauge("lease_waiting_calls", "Calls that wait for it.", ["lease"], waiting)
        yield from _rate_gauges(groups, now)


def _rate_gauges(groups: dict[str, list[LeaseStatus]], now: float) -> Iterator[GaugeMetricFamily]:
    uses = {(name,): [x.rate for x in leases if x.rate] for name, leases in groups.items()}
    # Different leases' rates do not add up to one.
    named = {key: own[0] for key, own in uses.items() if own and key != (_OTHER_LEASES,)}
    starts = {key: use.rate.starts for key, use in named.items()}
    periods = {key: use.rate.seconds for key, use in named.items()}
    used = {key: use.used for key, use in named.items()}
    waits = {key: max((u.frees_at or now) - now for u in own) for key, own in uses.items() if own}
    yield _gauge("lease_rate_starts", "Starts that its rate allows per period.", ["lease"], starts)
    yield _gauge("lease_rate_period_seconds", "The period of its rate.", ["lease"], periods)
    yield _gauge("lease_rate_used_starts", "Starts in the latest period.", ["lease"], used)
    yield _gauge("lease_rate_wait_seconds", "Until its rate allows a start.", ["lease"], waits)


def _gauge(name: str, text: str, labels: list[str], values: dict[Any, Any]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"maintenance_{name}", text, labels=labels)
    for label_values, value in values.items():
        if value is not None:
            gauge.add_metric(label_values, value)
    return gauge
