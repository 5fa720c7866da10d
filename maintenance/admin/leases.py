"""The list of leases, and each one's page with its timeline."""

from collections import Counter

from django.http import HttpRequest, HttpResponse

from maintenance.conf import config
from maintenance.forecast.ahead import Ahead
from maintenance.models import Action
from maintenance.rules.records import Scope
from maintenance.rules.states import waits_of
from maintenance.status.current import LeaseStatus, Status, lease_state
from maintenance.status.diagnosis import task_and_job
from maintenance.status.queues import queue_of
from maintenance.status.rates import rate_use
from maintenance.status.timeline import continued, last_used_at, read_timeline
from maintenance.store import snapshot
from maintenance.wording import label

from .base import StatusAdmin, name_in
from .chart import PERIODS, draw
from .listing import filtered, render_list, searched
from .log import latest_actions

_MOST_WAITERS = 50
_MOST_SHARED = 20
#: How far a timeline goes on past now, as a part of its period.
_FUTURE = 0.5


def lease_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    states = Counter(lease.state for lease in status.leases)
    options = {state: f"{state} ({count:,})" for state, count in states.items()}
    rows = searched(request, status.leases, _texts)
    rows = filtered(request, rows, "state", lambda lease: [lease.state])
    total, filters = len(status.leases), {"state": options}
    return render_list(admin, request, status, "leases", rows=rows, total=total, filters=filters)


def lease_page(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    lease = lease_named(status, name_in(request))
    period = request.GET.get("period", "")
    if period not in PERIODS:
        period = _opening_period(status, lease)
    seconds = PERIODS[period].seconds
    ahead = Ahead.of_lease(status, lease.name, seconds * _FUTURE)
    past = read_timeline(status, lease.name, seconds)
    timeline = continued(past, ahead.future(lease.name, seconds * _FUTURE))
    queue = queue_of(status, lease)[:_MOST_WAITERS]
    holders = lease.first_holders(lease.slots + _MOST_SHARED, status.now or 0)
    return admin.render(
        request,
        status,
        "lease",
        title=label(lease.name),
        lease=lease,
        holds=[(lease.name, call) for call in holders],
        unlisted_holds=len(lease.holders) - len(holders),
        queue=queue,
        ahead=ahead,
        unlisted=lease.waiting - len(queue),
        periods=PERIODS,
        period=period,
        chart=draw(timeline, PERIODS[period], lease.slots),
        actions=latest_actions(Action.objects.filter(scope=str(Scope.LEASE), name=lease.name)),
    )


def lease_named(status: Status, name: str) -> LeaseStatus:
    """A lease that the status does not list, such as an idle tenant's, is shown as idle."""
    if listed := next((lease for lease in status.leases if lease.name == name), None):
        return listed
    pauses = [pause for pause in status.pauses if pause.scope == Scope.ALL]
    now, rate = status.now or 0, None
    if config().rate_of(name):
        rate = rate_use(name, snapshot.start_log(name), [], now)
    state = lease_state([], [], pauses, rate, now)
    return LeaseStatus(name, config().slots_of(name), state, [], [], 0, pauses, rate)


def _opening_period(status: Status, lease: LeaseStatus) -> str:
    """The shortest that shows where the longest present wait began, or else the latest use."""
    now = status.now or 0
    waits = (wait for task in status.tasks for wait in waits_of(task.facts))
    age = max((now - wait.since for wait in waits if lease.name in wait.lease_set), default=None)
    if age is None:
        began = [holder.hold.started_at for holder in lease.holders]
        age = max(
            now - (min(began, default=None) or last_used_at(lease.name) or now),
            PERIODS["minutes"].seconds,
        )
    return next((key for key, period in PERIODS.items() if period.seconds > age), "month")


def _texts(lease: LeaseStatus) -> list[str]:
    calls = (*lease.holders, *lease.waiters)
    return [lease.name, *map(task_and_job, calls), *(call.hold.host for call in lease.holders)]
