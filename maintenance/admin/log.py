"""The record of what operators did, from the admin and the command line alike."""

from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Lower
from django.http import HttpRequest, HttpResponse

from maintenance.models import Action
from maintenance.status.current import Status

from .base import StatusAdmin
from .listing import render_list, search_words, wanted

_VERBS = ("run", "pause", "resume", "cancel", "release", "clear", "forget", "requeue", "restored")
_SEARCHED = ("name", "actor", "reason", "detail")
_NEWEST_FIRST = ("-done_at", "-id")
_LATEST = 10


def action_list(admin: StatusAdmin, request: HttpRequest, status: Status) -> HttpResponse:
    # Not `icontains`: on MySQL that follows the columns' case-sensitive collation.
    lowered = {f"lower_{name}": Lower(name, output_field=TextField()) for name in _SEARCHED}
    actions = Action.objects.alias(**lowered).order_by(*_NEWEST_FIRST)
    for word in search_words(request):
        # SQLite lowers ASCII letters only, so the word is also tried as it was typed.
        matches = [(f"{name}__contains", w) for name in lowered for w in {word, word.lower()}]
        actions = actions.filter(Q(*matches, _connector=Q.OR))
    if verb := wanted(request, "action"):
        actions = actions.filter(verb=verb)
    total, filters = Action.objects.count(), {"action": {verb: verb for verb in _VERBS}}
    return render_list(admin, request, status, "log", rows=actions, total=total, filters=filters)


def latest_actions(actions: QuerySet[Action]) -> list[Action]:
    return list(actions.order_by(*_NEWEST_FIRST)[:_LATEST])
