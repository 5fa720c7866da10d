"""The page that every action goes through. It does what it showed, once, or nothing.

A form carries a ticket and the premise of its page. The action's transaction checks both.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from maintenance.exceptions import OperationError, StoreUnavailableError
from maintenance.links import page_url
from maintenance.operations import actions, broker_timeouts
from maintenance.rules.records import Scope
from maintenance.status.current import Status
from maintenance.store import auditing
from maintenance.store.auditing import ChangedError, Confirmation, Operator
from maintenance.wording import printable

from .base import Page, StatusAdmin, name_in
from .forms import ReasonForm

_REPEATED = (
    "This form had been submitted already, so nothing more was done. "
    "The operator actions show what it did."
)


class Answer(NamedTuple):
    text: str
    level: int = messages.SUCCESS


@dataclass(frozen=True, kw_only=True)
class Proposal:
    title: str
    button: str  # empty if there are only `alternatives`
    explanation: list[str]
    premise: str
    form: ReasonForm
    #: Takes the form's values. It raises `OperationError` only if it has changed nothing.
    perform: Callable[[dict[str, Any], Operator], Answer]
    warning: str = ""
    #: Narrower actions to offer: each one's text and address.
    alternatives: Sequence[tuple[str, str]] = ()
    returns_to_list: bool = False


Proposer = Callable[[HttpRequest, Status, Scope, str], Proposal]


def page(propose: Proposer, permission: str, scope: Scope) -> Page:
    """The page that confirms an action. `propose` raises `OperationError` to refuse it."""
    return partial(_confirm, propose, permission, scope)


def _confirm(
    propose: Proposer,
    permission: str,
    scope: Scope,
    admin: StatusAdmin,
    request: HttpRequest,
    status: Status,
) -> HttpResponse:
    if not request.user.has_perm(f"maintenance.{permission}"):
        raise PermissionDenied
    name = "" if scope == Scope.ALL else name_in(request)
    listing = page_url(request, f"{admin.opts.model_name}_changelist")
    back = page_url(request, f"{scope}_detail", name=name) if name else listing
    confirmation = _confirmation_in(request)

    def leave(answer: Answer, address: str = back) -> HttpResponse:
        admin.message_user(request, printable(answer.text), answer.level)
        return HttpResponseRedirect(address)

    proposal, refusal = None, ""
    try:
        proposal = propose(request, status, scope, name)
        if request.method == "POST" and (answer := _submit(request, proposal, confirmation)):
            return leave(answer, listing if proposal.returns_to_list else back)
    except (OperationError, ValueError) as error:
        refusal = printable(error)
    except StoreUnavailableError as error:
        if proposal is None:
            raise
        refusal = (
            f"The lease database did not answer ({error}), so this may or may not have taken "
            "effect. Submit it again: it will not be done twice."
        )
        return _ask(admin, request, status, proposal, confirmation, refusal, back)
    # The second click of two is refused because the first has worked, and that is no failure.
    if confirmation and auditing.is_spent(confirmation):
        return leave(Answer(_REPEATED, messages.INFO))
    if proposal is None:
        return leave(
            Answer(refusal, messages.ERROR), back if _exists(status, scope, name) else listing
        )
    return _ask(admin, request, status, proposal, confirmation, refusal, back)


def _confirmation_in(request: HttpRequest) -> Confirmation | None:
    ticket = request.POST.get("ticket", "")
    if re.fullmatch("[0-9a-f]{32}", ticket):
        return Confirmation(ticket, request.POST.get("premise", ""))
    return None


def _submit(
    request: HttpRequest, proposal: Proposal, confirmation: Confirmation | None
) -> Answer | None:
    """None if the form has errors."""
    # The transaction has the last word. This look lets a stale form fail before its fields do.
    if confirmation is None or confirmation.premise != proposal.premise:
        raise ChangedError
    if not proposal.form.is_valid():
        return None
    values = proposal.form.cleaned_data
    by = actions.operator(request.user.get_username(), values["reason"])
    with broker_timeouts.commit_then_send() as sending:
        answer = proposal.perform(values, by._replace(confirmation=confirmation))
    if sending.late:
        return Answer(f"{answer.text} {broker_timeouts.UNANSWERED}", messages.WARNING)
    return answer


def _exists(status: Status, scope: Scope, name: str) -> bool:
    return scope != Scope.TASK or status.task(name) is not None


def _ask(
    admin: StatusAdmin,
    request: HttpRequest,
    status: Status,
    proposal: Proposal,
    confirmation: Confirmation | None,
    refusal: str,
    back: str,
) -> HttpResponse:
    return admin.render(
        request,
        status,
        "confirm",
        title=proposal.title,
        proposal=proposal,
        ticket=confirmation.ticket if confirmation else secrets.token_hex(16),
        refusal=refusal,
        name=request.GET.get("name", ""),
        back=back,
    )
