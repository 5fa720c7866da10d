"""The record of what operators did, from the admin and the command line alike."""

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from maintenance.models import Action
from maintenance.status.current import Status

from .base import StatusAdmin
from .listing import render_list, search_in, wanted
from .search import in_any

_VERBS = ("run", "pause", "resume", "cancel", "release", "clear", "forget", "requeue", "restored")
_SEARCHED = ("verb", "scope", "name", "actor", "reason", "detail")
_NEWEST_FIRST = ("-done_at", "-id")
_LATEST = 10


def action_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    actions = Action.objects.order_by(*_NEWEST_FIRST)
    for pattern in search_in(request).patterns:
        actions = actions.filter(in_any(pattern, *_SEARCHED))
    if verb := wanted(request, "action"):
        actions = actions.filter(verb=verb)
    total, filters = Action.objects.count(), {"action": {verb: verb for verb in _VERBS}}
    return render_list(admin, request, status, "log", rows=actions, total=total, filters=filters)


def latest_actions(actions: QuerySet[Action]) -> list[Action]:
    return list(actions.order_by(*_NEWEST_FIRST)[:_LATEST])
