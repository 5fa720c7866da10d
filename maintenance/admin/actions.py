"""Each action as its page proposes it: what it will do, on what premise, and what it then says."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest

from maintenance.exceptions import OperationError
from maintenance.links import page_url
from maintenance.operations import actions, manual_runs
from maintenance.rules import premises
from maintenance.rules.calls import Kind
from maintenance.rules.records import Pause, Scope
from maintenance.rules.stages import Running
from maintenance.rules.states import State
from maintenance.status.current import Status, TaskStatus
from maintenance.status.diagnosis import (
    describe_holder,
    describe_holders,
    describe_pause,
    headline,
    task_and_job,
)
from maintenance.status.names import check_lease
from maintenance.status.parked import describe_stage, find_calls
from maintenance.status.progress import describe_progress
from maintenance.store import operations
from maintenance.store.auditing import Operator
from maintenance.wording import duration, label, plural

from .base import name_in
from .confirming import Answer, Proposal
from .forms import PauseForm, ReasonForm, RunForm
from .leases import lease_named

_MOST_LISTED = 10
_MOST_JOBS = 50


def run(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    task, now = _task(status, name), status.now or 0
    schedules = [schedule for schedule in task.facts.schedules if schedule.id]
    needs_arguments = not manual_runs.takes(manual_runs.sendable(name))
    if needs_arguments and not schedules:
        raise OperationError("This task needs arguments, and has no schedule to take them from.")
    latest = operations.latest_manual_run(name)
    pauses = [describe_pause(pause, now) for pause in status.pauses_of(task)]

    def perform(values: dict[str, Any], by: Operator) -> Answer:
        call_id, doubt = manual_runs.run_now(name, by, values.get("schedule"))
        if doubt:
            text = f"Call {call_id} of {label(name)} may or may not have been sent: {doubt}."
            return Answer(
                f"{text} See whether it turns up before you send another.", messages.WARNING
            )
        return Answer(" ".join([f"Sent {label(name)} as call {call_id}.", *pauses[:1]]))

    return Proposal(
        title=f"Run {label(name)} now",
        button="Send the task",
        explanation=[
            "This sends one call. The schedule is not affected."
            if task.facts.spec.watched
            else (
                "This sends one call. It waits its turn for the lease like any other, and for a "
                "pause or window to allow it. The schedule is not affected."
            ),
            *pauses[:_MOST_LISTED],
            *(
                [f"{latest.actor} last sent it {duration(now - latest.done_at)} ago."]
                if latest
                else []
            ),
        ],
        premise=operations.run_premise(latest, manual_runs.schedules_digest(name)),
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
    may_shorten = request.user.has_perm("maintenance.resume_task")
    replaces = "This pause replaces that one" + ("." if may_shorten else ", and has to outlast it.")

    def perform(values: dict[str, Any], by: Operator) -> Answer:
        actions.pause(scope, name, values["length"], by, may_shorten=may_shorten, status=status)
        return Answer(f"Paused {what} for {duration(values['length'])}.")

    return Proposal(
        title=f"Pause {what}",
        button="Pause",
        explanation=[
            (
                "Nothing new starts until the pause ends. Running work finishes, or steps aside "
                "at its next checkpoint. Calls that arrive meanwhile wait, and their streaks keep"
                " counting."
            ),
            *(
                f"{describe_pause(own, now)} {'That pause stays.' if own.token else replaces}"
                for own in _pauses(status, scope, name)
            ),
            *describe_holders(covered, now, _MOST_LISTED),
        ],
        premise=premises.of_pauses(status.pauses, scope, name),
        form=PauseForm(_data(request)),
        perform=perform,
    )


def resume(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    now, what = status.now or 0, _target(scope, name)
    if not (own := _pauses(status, scope, name)):
        raise OperationError(f"There is no pause of {what}.")
    others = [pause for pause in status.pauses if pause not in own]
    staying = [f"Still paused: {_targets(others)}."] if others else []

    def perform(values: dict[str, Any], by: Operator) -> Answer:
        actions.resume(scope, name, by)
        return Answer(" ".join([f"Ended the pause of {what}.", *staying]))

    return Proposal(
        title=f"Resume {what}",
        button="Resume",
        explanation=[
            *(describe_pause(pause, now) for pause in own),
            "Resuming ends that now. Calls that nothing else holds back then take their turns.",
            *staying,
        ],
        premise=premises.of_pauses(status.pauses, scope, name),
        form=ReasonForm(_data(request)),
        perform=perform,
    )


def release(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    lease, now = lease_named(status, name), status.now or 0
    held = next((c for c in lease.holders if str(c.hold.fence) == request.GET.get("fence")), None)
    if held is None:
        raise OperationError(
            "That hold has ended, or the lease has another holder now. Nothing was released."
        )
    fence = held.hold.fence

    def perform(values: dict[str, Any], by: Operator) -> Answer:
        actions.release(name, fence, by)
        where = f"{task_and_job(held)} on {held.hold.host}"
        return Answer(f"Released hold {fence} of {label(name)}. {where} may still be running.")

    others = ", ".join(f"`{other}`" for other in held.leases if other != name)
    effect = "and its slot is free for a waiter that nothing else holds back"
    if name in held.shared:
        effect = "and the lease has no other shared holder"
        if staying := len(lease.shared_holders) - 1:
            effect = f"but any plain call still waits for {plural(staying, 'other shared holder')}"
    return Proposal(
        title=f"Force release {label(name)}",
        button=f"Release hold {fence}",
        explanation=[
            describe_holder(name, held, now),
            (
                f"This ends hold {fence} (process {held.hold.pid}) and no other. Its run is "
                f"recorded as lost, {effect}."
            ),
            *([f"It also frees {others}, which the same run holds."] if others else []),
            *(describe_pause(pause, now) for pause in lease.pauses),
        ],
        warning="The work may still be running, and can overlap the next holder. It is told to "
        "stop when it next renews its lease, which a frozen process does not do.",
        premise=str(fence),
        form=ReasonForm(_data(request)),
        perform=perform,
    )


def cancel(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    call, now = find_calls(name_in(request, "call"))[0], status.now or 0
    operations.check_cancellable(call, now)
    explanation = [
        f"Call {call.public_id} of {task_and_job(call)} is parked: {describe_stage(call, now)}."
    ]
    if isinstance(call.state, Running):
        explanation = [f"Call {call.public_id}: {describe_holder(call.leases[0], call, now)}"]
        explanation += [
            "It stops at its next checkpoint. If it returns or fails first, that stands."
        ]
        if not call.state.checkpoint_at:
            explanation += ["This run has made no checkpoint yet, and its code may have none."]
        if call.state.has_standby:
            explanation += ["A tick that waits behind it may then start."]
    if progress := describe_progress(call, now):
        explanation += [f"Progress: {progress}."]
    ending = (
        "Its caller gets `CancelledError`" if call.kind == Kind.INLINE else "It ends as REVOKED"
    )
    verb = "Stop" if premises.has_begun(call) else "Drop"
    return Proposal(
        title=f"{verb} a call of {label(call.task)}",
        button=f"{verb} this call",
        explanation=[*explanation, f"{ending}, which is neither a success nor a failure."],
        warning="What it has not done stays undone. No other call or schedule is cancelled.",
        premise=premises.of_call(call),
        form=ReasonForm(_data(request)),
        perform=lambda _, by: Answer(actions.cancel(call, by)),
    )


def clear(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    task, job = _task(status, name), request.GET.get("job") or None
    troubles = task.troubles()
    if job:
        shown = [f for f in task.findings if f.severity and task.job_of(f).id == job]
    else:
        failed = {state.job.id for state in task.facts.job_states if state.failure}
        shown = [
            f for f in task.findings if f.state == State.FAILING and task.job_of(f).id in failed
        ]
    if not (shown if job else troubles):
        raise OperationError(f"{'That job' if job else 'The task'} has no alarm. Nothing was done.")
    chosen = actions.choose_jobs(task, job=job)
    what = "its failure, lateness and given-up work" if job else plural(len(shown), "failure")

    def perform(values: dict[str, Any], by: Operator) -> Answer:
        cleared = actions.forget_jobs(task, by, job=job)
        return Answer(f"Cleared {plural(cleared, 'job')} of {label(name)}, and dropped no call.")

    return Proposal(
        title=f"Clear {'one alarm' if job else 'the failures'} of {label(name)}",
        button=("Clear this alarm" if job else f"Clear {what}") if shown else "",
        explanation=[
            *(f"{headline(task, finding)}." for finding in shown[:_MOST_LISTED]),
            f"This clears {what}, and drops no call." if shown else "No job has a failure.",
            "A call that waits or runs for too long goes on alarming.",
        ],
        alternatives=[
            (
                f"Clear only {task.job_name(finding) or name} ({finding.state})",
                page_url(request, "task_clear", name=name, job=task.job_of(finding).id),
            )
            for finding in ([] if job else troubles[:_MOST_JOBS])
        ],
        premise=chosen.premise(task.facts.job_states),
        form=ReasonForm(_data(request)),
        perform=perform,
    )


def forget(request: HttpRequest, status: Status, scope: Scope, name: str) -> Proposal:
    task, waiting = _task(status, name), operations.unstarted_calls(name)
    failures = sum(bool(state.failure) for state in task.facts.job_states)

    def perform(values: dict[str, Any], by: Operator) -> Answer:
        dropped = actions.forget(name, by)
        return Answer(f"Forgot {label(name)}, and dropped {plural(dropped, 'call')}.")

    return Proposal(
        title=f"Forget {label(name)}",
        button="Forget the whole task",
        explanation=[
            (
                "This is for a task that was renamed or removed. It ends the task's streak and "
                f"clears the state of all its jobs, with {plural(failures, 'failure')}. Its "
                "history stays, and a running call is left to finish."
            ),
            "A task that is still in the code comes back as new.",
        ],
        warning=f"This drops {plural(waiting.calls, 'waiting call')} for good, of every job."
        if waiting.calls
        else "",
        premise=waiting.premise(task.facts.job_states),
        form=ReasonForm(_data(request)),
        perform=perform,
        returns_to_list=True,
    )


def _data(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def _task(status: Status, name: str) -> TaskStatus:
    if task := status.task(name):
        return task
    raise OperationError(f"No guarded task is called {name!r}. Nothing was done.")


def _target(scope: str, name: str) -> str:
    return "everything" if scope == Scope.ALL else f"the {scope} {label(name)}"


def _targets(pauses: list[Pause]) -> str:
    targets = list(dict.fromkeys(_target(pause.scope, pause.name) for pause in pauses))
    return ", ".join(targets[:_MOST_LISTED]) + (" and others" if targets[_MOST_LISTED:] else "")


def _pauses(status: Status, scope: Scope, name: str) -> list[Pause]:
    return [pause for pause in status.pauses if pause.is_of(scope, name)]
