"""The pages that confirm an operator's action, and carry it out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from maintenance.exceptions import OperationError, StoreUnavailableError
from maintenance.links import page_url
from maintenance.operations import actions, manual_runs
from maintenance.rules.records import Pause, Scope
from maintenance.status.current import Status, TaskStatus
from maintenance.status.diagnosis import describe_holder, describe_pause
from maintenance.status.names import check_lease
from maintenance.store.operations import Operator
from maintenance.wording import duration, label, plural, printable

from .base import Page, StatusAdmin, name_in
from .forms import ForgetForm, PauseForm, ReasonForm, RunForm
from .leases import lease_named

_MOST_HOLDS = 10


@dataclass(frozen=True, kw_only=True)
class Proposal:
    title: str
    button: str
    explanation: list[str]
    form: ReasonForm
    #: Takes the form's values, and returns what to tell the operator.
    perform: Callable[[dict[str, Any], Operator], str]
    warning: str = ""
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
    try:
        proposal = propose(request, status, scope, name)
    except OperationError as refusal:
        admin.message_user(request, printable(refusal), messages.ERROR)
        return HttpResponseRedirect(back)

    form = proposal.form
    if form.is_valid():
        try:
            by = actions.operator(request.user.get_username(), form.cleaned_data["reason"])
            outcome = proposal.perform(form.cleaned_data, by)
        except (OperationError, ValueError) as refusal:
            form.add_error(None, printable(refusal))
        except StoreUnavailableError as error:
            advice = "Look at the operator actions to see whether this took effect."
            form.add_error(None, f"The lease database did not answer ({error}). {advice}")
        else:
            admin.message_user(request, outcome, messages.SUCCESS)
            return HttpResponseRedirect(listing if proposal.returns_to_list else back)
    return admin.render(
        request, status, "confirm", title=proposal.title, proposal=proposal, name=name, back=back
    )


def run(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    schedules = _task(status, name).facts.schedules
    needs_arguments = not manual_runs.takes(manual_runs.sendable(name))
    if needs_arguments and not schedules:
        raise OperationError("This task needs arguments, and has no schedule to take them from.")

    def perform(values: dict[str, Any], by: Operator) -> str:
        call_id = manual_runs.run_now(name, by, values.get("schedule"))
        return f"Sent {label(name)} as call {call_id}. It starts when it gets its lease."

    return Proposal(
        title=f"Run {label(name)} now",
        button="Send the task",
        explanation=[
            (
                "This sends one call. It waits its turn for the lease like any other, and for a "
                "pause or window to allow it. The schedule is not affected."
            )
        ],
        form=RunForm(_data(request), schedules, needs_arguments=needs_arguments),
        perform=perform,
    )


def pause(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    now, what = status.now or 0, _target(scope, name)
    if scope == Scope.TASK:
        _task(status, name)
    elif scope == Scope.LEASE:
        check_lease(status, name)
    covered = status.holders_under(Pause(scope, name, now, now))
    holds = [describe_holder(lease, call, now) for lease, call in covered]
    earlier = _pauses(status, scope, name)

    def perform(values: dict[str, Any], by: Operator) -> str:
        actions.pause(scope, name, values["length"], by)
        return f"Paused {what} for {duration(values['length'])}."

    return Proposal(
        title=f"Pause {what}",
        button="Pause",
        explanation=[
            (
                "Nothing new starts until the pause ends. Running work finishes, or steps aside "
                "at its next checkpoint. Calls that arrive meanwhile wait, and their streaks keep"
                " counting."
            ),
            *(f"{sentence} This pause replaces that one." for sentence in earlier),
            *holds[:_MOST_HOLDS],
        ],
        form=PauseForm(_data(request)),
        perform=perform,
    )


def resume(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    what = _target(scope, name)
    if not (pauses := _pauses(status, scope, name)):
        raise OperationError(f"There is no pause of {what}.")

    def perform(values: dict[str, Any], by: Operator) -> str:
        actions.resume(scope, name, by)
        return f"Resumed {what}."

    return Proposal(
        title=f"Resume {what}",
        button="Resume",
        explanation=[*pauses, "Resuming ends that pause now, and wakes the calls that wait."],
        form=ReasonForm(_data(request)),
        perform=perform,
    )


def release(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    holders = lease_named(status, name).holders
    held = next(
        (call for call in holders if str(call.hold.fence) == request.GET.get("fence")), None
    )
    if held is None:
        raise OperationError(
            "That hold has ended, or the lease has another holder now. Nothing was released."
        )

    def perform(values: dict[str, Any], by: Operator) -> str:
        actions.release(name, held.hold.fence, by)
        where = printable(f"{held.task} on {held.hold.host}")
        return f"Released hold {held.hold.fence} of {label(name)}. {where} may still be running."

    others = ", ".join(f"`{lease}`" for lease in held.leases if lease != name)
    return Proposal(
        title=f"Force release {label(name)}",
        button=f"Release hold {held.hold.fence}",
        explanation=[
            describe_holder(name, held, status.now or 0),
            (
                f"This ends hold {held.hold.fence} (process {held.hold.pid}) and no other. Its run "
                "is recorded as lost, and the next waiter starts at once."
            ),
            *([f"It also frees {others}, which the same run holds."] if others else []),
        ],
        warning="The work may still be running, and can overlap the next holder. It is told to "
        "stop when it next renews its lease, which a frozen process does not do.",
        form=ReasonForm(_data(request)),
        perform=perform,
    )


def forget(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    task = _task(status, name)
    waiting = sum(wait.calls for wait in task.facts.waits)
    calls = plural(waiting, "waiting call")
    bad_jobs = {task.job_of(found).id: task.job_name(found) or name for found in task.troubles()}

    def perform(values: dict[str, Any], by: Operator) -> str:
        if job := values.get("job"):
            cleared = actions.forget_jobs(task, by, job=None if job == ForgetForm.FAILURES else job)
            return f"Cleared {plural(cleared, 'job')} of {label(name)}, and dropped no call."
        dropped = actions.forget(name, by)
        return f"Forgot {label(name)}, and dropped {plural(dropped, 'call')}."

    return Proposal(
        title=f"Forget {label(name)}",
        button="Forget",
        explanation=[
            (
                "This is for a task that was renamed or removed. It ends the task's streak and "
                "clears its state. Its history stays, and a running call is left to finish."
            ),
            "A task that is still in the code comes back as new.",
        ],
        warning=f"Forgetting the whole task drops {calls} for good." if waiting else "",
        form=ForgetForm(_data(request), bad_jobs),
        perform=perform,
        returns_to_list=True,
    )


def _data(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def _task(status: Status, name: str) -> TaskStatus:
    if task := status.task(name):
        return task
    raise Http404("No guarded task has this name.")


def _target(scope: Scope, name: str) -> str:
    return "everything" if scope == Scope.ALL else f"the {scope} {label(name)}"


def _pauses(status: Status, scope: Scope, name: str) -> list[str]:
    own = (pause for pause in status.pauses if (pause.scope, pause.name) == (scope, name))
    return [describe_pause(pause, status.now or 0) for pause in own]
