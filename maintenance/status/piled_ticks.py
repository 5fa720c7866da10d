"""Finds the header that keeps a schedule's waiting ticks from replacing each other."""

from collections.abc import Mapping

from django.db.models import Count, Max, Min
from django.db.models.functions import Right

from maintenance.celery.messages import custom_headers_in
from maintenance.conf import config
from maintenance.models import Call, Message
from maintenance.rules import twins
from maintenance.rules.calls import Kind
from maintenance.rules.stages import WAITING
from maintenance.rules.states import Facts

_PILE = 3
_MOST_PILES = 50


def add_splitting_headers(facts: Mapping[str, Facts]) -> None:
    if all(sum(wait.calls for wait in known.waits) < _PILE for known in facts.values()):
        return
    # The second half of a twin key stands for the arguments and the queue.
    piles = (
        Call.objects.filter(kind=Kind.TICK.value, has_message=True, stage__in=[*map(str, WAITING)])
        .values("task", "schedule", same=Right("twin", 16))
        .annotate(ticks=Count("twin", distinct=True), one=Min("id"), other=Max("id"))
        .filter(ticks__gte=_PILE)
        .values_list("task", "schedule", "one", "other")
    )
    samples = list(piles[:_MOST_PILES])
    stored = Message.objects.filter(call_id__in=[i for sample in samples for i in sample[2:]])
    headers = {
        call_id: twins.identifying(custom_headers_in(metadata), config().ignore_headers)
        for call_id, metadata in stored.exclude(metadata="").values_list("call_id", "metadata")
    }
    for task, schedule, one, other in samples:
        if task in facts and one in headers and other in headers:
            first, last = headers[one], headers[other]
            if names := sorted(k for k in first | last if first.get(k) != last.get(k)):
                facts[task].splitting_headers[schedule] = names
