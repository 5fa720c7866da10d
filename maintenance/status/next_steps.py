"""What an operator should do about a bad state, with the command that does it."""

import sys

from django.conf import settings

from maintenance.rules.calls import Call
from maintenance.rules.endings import obstacle_to_cancelling
from maintenance.rules.records import Pause, Reason, Scope
from maintenance.rules.states import State
from maintenance.wording import printable, shell_word

from .current import Status, TaskStatus
from .queues import places_of
from .rates import awaited_rate
from .situation import Situation, situation_of

#: A live sweeper serves a timer well within this.
_SWEEP_OVERDUE_SECONDS = 15


def next_step(status: Status, task: TaskStatus) -> list[str]:
    """The sentence that ends a diagnosis, or none if the task's state is not bad."""
    if not task.severity:
        return []
    if not status.sound:
        return [step_for_database(status)]
    name = task.job_name(task.findings[0])
    whose = f", for `{shell_word(name)}`" if name and len(task.troubles()) > 1 else ""
    return [printable(f"Next{whose}: {_step(status, situation_of(status, task))}.")]


def step_for_database(status: Status) -> str:
    if status.error:
        return "Next: check that the database is up, and migrated: `manage.py migrate maintenance`."
    return f"Next: let the site write to its primary database, then run {command('check')}."


def _step(status: Status, at: Situation) -> str:
    task, now = at.task, status.now or 0
    own = [(lease, call) for lease, call in at.holders if call.job.id == at.job.id]
    match at.finding.state:
        case State.UNKNOWN if task.facts.error:
            return "correct what `manage.py check` reports, and deploy"
        case State.UNKNOWN:
            return f"correct that periodic task, then run {command('why', task.name)}"
        case State.OVERDUE:
            return _for_lateness(status, at)
        case State.STARVED | State.PAUSED:
            return _for_wait(status, at)
        case State.FAILING if not (own := [held for held in own if held[1].hold_expired(now)]):
            log = "its output" if task.facts.spec.app is None else "the worker's log"
            return f"find the cause in {log}, fix it and run the job again. {_to_clear(at)}"
        case State.FAILING:
            # An expired hold that nobody needs is kept, so no sweep would end it.
            hold = own[0][1].hold
            process = f"pid {hold.pid} on {shell_word(hold.host)}"
            return f"check that {process} has ended, then run the job again"
        case State.STALLED:
            own.sort(key=lambda held: held[1].hold.checkpoint_at or held[1].hold.started_at)
    if runs := [call for call in task.facts.holds if call.job.id == at.job.id and not call.leases]:
        hold = min(runs, key=lambda call: call.hold.started_at).hold
        return f"look at its run, pid {hold.pid} on {shell_word(hold.host)}. If it is hung, stop it"
    return _for_holder(*own[0], now) if own else f"run {command('status')}"


def _for_lateness(status: Status, at: Situation) -> str:
    facts = at.task.facts
    if facts.unknown_task:
        known = _celery(at, "inspect registered")
        return f"correct the schedule's task, or deploy it. {known} lists what workers have"
    if not at.finding.detail and at.waits:
        return _for_wait(status, at)
    if not (at.finding.detail or any(schedule.enabled for schedule in facts.schedules)):
        return f"run it, and check whatever should have. Then run {command('why', at.task.name)}"
    return (
        f"check that beat is running, or start it: {_celery(at, 'beat')}. If it is, check that a "
        f"worker takes this task's queue: {_celery(at, 'inspect active_queues')}"
    )


def _for_wait(status: Status, at: Situation) -> str:
    name = at.task.name
    if at.task.facts.restored:
        run, drop = command("restored run", name), command("restored drop", name)
        return f"if those calls are safe to repeat, {run}. If not, {drop}"
    if at.pauses:
        return f"wait for the pause to end, or end it: {_resume(at.pauses[0])}"
    if not any(wait.calls for wait in at.waits):
        if any(wait.expired_ticks for wait in at.waits):
            return f"use Run now in the admin, or check that beat runs: {_celery(at, 'beat')}"
        return f"run the job again. {_to_clear(at)}"
    if at.reason in (Reason.UNDECODABLE, Reason.UNKNOWN_TASK):
        drop = command("forget", name)
        return f"deploy the task and its serializer. To drop all its calls instead: {drop}"
    if at.deferred_itself or at.reason == Reason.OUTSIDE_WINDOW:
        cause = "fix the cause that it names" if at.deferred_itself else "wait for its window"
        return f"{cause}. It starts by itself, which {command('status --watch')} will show"
    return _for_ready_call(status, at)


def _for_ready_call(status: Status, at: Situation) -> str:
    name, now = at.task.name, status.now or 0
    if call := at.throttled:
        return _for_rate(call, now)
    if not (at.reason == Reason.NO_WORKER or at.awaits_rate_limit):
        for lease in at.leases:
            if holders := at.holders_in_the_way(lease, now):
                return _for_holder(lease.name, holders[0], now)
        if ahead := [task for place in places_of(status, name, at.leases) for task in place.ahead]:
            pause = command("pause --for 1h --reason 'let a starved task run'", task=ahead[0])
            return f"hold back the task that is ahead of it: {pause}"
    if queue := next((wait.queue for wait in at.waits if wait.queue), ""):
        start = _celery(at, f"worker --queues={shell_word(queue)}")
        return f"start a worker on its queue, or free a slot there: {start}"
    return f"check that the process that waits is alive, then run {command('sweep')}"


def _for_rate(call: Call, now: float) -> str:
    if now - (call.due_at or now) > _SWEEP_OVERDUE_SECONDS:
        return f"start a worker, or run {command('sweep')}: nobody has served its rate's queue"
    return f"send fewer calls on `{awaited_rate(call)}`, or raise its rate in RATES and deploy"


def _for_holder(lease: str, holder: Call, now: float) -> str:
    process = f"pid {holder.hold.pid} on {shell_word(holder.hold.host)}"
    if holder.hold_expired(now):
        return f"check that {process} has ended, then start a worker or run {command('sweep')}"
    release = command(f"release --fence {holder.hold.fence}", lease)
    stop = f" To stop it at its next checkpoint: {command('cancel', holder.public_id)}."
    who, remedy = "holder", "free the lease"
    if lease in holder.shared:
        who, remedy = "shared holder", "end that hold"
    return (
        f"look at the {who}, {process}, id {shell_word(holder.public_id)}."
        f"{'' if obstacle_to_cancelling(holder, now) else stop}"
        f" If it is hung, {remedy} by force: {release}"
    )


def _to_clear(at: Situation) -> str:
    # By id, since two jobs can be shown under one name.
    return f"To clear the alarm without a run: {command('forget', at.task.name, job=at.job.id)}"


def _resume(pause: Pause) -> str:
    if pause.scope == Scope.ALL:
        return command("resume --all")
    return command("resume", **{str(pause.scope): pause.name})


def command(verb: str, target: str = "", **options: str) -> str:
    """A name that starts with a dash must not be taken for an option."""
    words = [verb]
    for option, value in options.items():
        words.append(f"--{option}{'=' if value.startswith('-') else ' '}{shell_word(value)}")
    if target:
        words.append(("-- " if target.startswith("-") else "") + shell_word(target))
    return f"`manage.py maintenance {' '.join(words)}`"


def _celery(at: Situation, arguments: str) -> str:
    """Celery does not record the `-A` that finds an app, so this looks in the usual places."""
    packages = (at.task.facts.spec.app, (settings.SETTINGS_MODULE or "").partition(".")[0])
    app = next((name for name in packages if f"{name}.celery" in sys.modules), "YOUR_APP")
    return f"`celery -A {app} {arguments}`"
