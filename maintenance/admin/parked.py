"""The parked calls of a task, or of one of its jobs."""

from typing import Any

from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse

from maintenance.exceptions import OperationError
from maintenance.forecast.ahead import Ahead
from maintenance.status.current import Status
from maintenance.status.parked import ParkedCalls, describe_stage
from maintenance.wording import label

from .base import StatusAdmin, name_in


def parked_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    name, job = name_in(request), request.GET.get("job") or None
    if not (task := status.task(name)):
        raise Http404("No guarded task has this name.")
    parked: Any
    try:
        parked = ParkedCalls.of(task, job)
    except OperationError:  # as when the job's last call has just been cancelled
        parked = []
    page = Paginator(parked, admin.list_per_page).get_page(request.GET.get("p"))
    return admin.render(
        request,
        status,
        "parked",
        title=f"Parked calls of {label(name)}",
        name=name,
        job=job or "",
        paging=page,
        ahead=Ahead.of_task(status, task, [call.job.id for call in page.object_list]),
        rows=[(call, describe_stage(call, status.now or 0)) for call in page.object_list],
    )
