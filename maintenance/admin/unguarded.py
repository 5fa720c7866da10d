"""The list of the schedules that take no lease, those that overlapped most first."""

from django.http import HttpRequest, HttpResponse

from maintenance.status.current import Status
from maintenance.status.unguarded import Survey, Unguarded

from .base import StatusAdmin
from .listing import Facets, faceted, render_list, searched


def unguarded_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    survey = Survey(status)
    facets: Facets[Unguarded] = {
        "overlapped": lambda row: ["yes" if row.seconds else "no" if row.task else "not watched"],
        "task": lambda row: [row.schedule.task],
    }
    rows = searched(request, survey.rows, lambda row: (row.schedule.name, row.schedule.task))
    return render_list(
        *(admin, request, status, "unguarded"),
        shown_as=lambda row: (row, survey.partners(row)),
        context={"since": survey.since},
        **faceted(request, survey.rows, rows, facets),
    )
