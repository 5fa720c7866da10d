"""Why a task is in its state, in the words that the alert, the admin and `why` all use."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from maintenance.conf import config
from maintenance.rules.calls import Call
from maintenance.rules.records import RELEASED, REPORTED, Pause, Reason, Result, Scope
from maintenance.rules.stages import Stage
from maintenance.rules.states import Finding, State
from maintenance.rules.window import window_from
from maintenance.times import local
from maintenance.wording import duration, plural, printable, with_job

from .current import Status, TaskStatus
from .next_steps import next_step
from .progress import progress_sentences
from .queues import places_of
from .rates import describe_rate, describe_rate_wait
from .situation import Situation, situation_of

_MOST_LISTED = 3
_MOST_JOBS = 10
_REASONS: dict[str, str] = {
    Reason.NO_WORKER: "It was woken, but no worker has taken it from its queue.",
    Reason.UNDECODABLE: "Its parked call cannot be decoded: check accept_content.",
    Reason.UNKNOWN_TASK: "The worker that received its wake does not know this task.",
    Reason.YIELDED: "It stepped aside at a checkpoint and will resume from there.",
}


def diagnose(
    status: Status, task: TaskStatus, *, other_jobs: bool = True, expected: Sequence[str] = ()
) -> list[str]:
    """Plain sentences: the state first, and what to do about a bad one last."""
    return [*explain(status, task, other_jobs=other_jobs), *expected, *next_step(status, task)]


def explain(status: Status, task: TaskStatus, *, other_jobs: bool = True) -> list[str]:
    sentences = [f"{task.name} {summary(task.findings[0])}."]
    if task.facts.unknown_task and any(schedule.enabled for schedule in task.facts.schedules):
        sentences.append("A schedule sends this task, but no worker is known to have it.")
    if status.now is not None:
        sentences += _details(status, task, status.now)
        sentences += _other_jobs(task) if other_jobs else ()
    return [printable(sentence) for sentence in sentences]


def headline(task: TaskStatus, finding: Finding) -> str:
    """One finding, with the task and the job that it concerns."""
    return f"{with_job(task.name, task.job_name(finding))} {summary(finding)}"


def summary(finding: Finding) -> str:
    """One finding, as the words that follow the task's name."""
    age, limit = duration(finding.seconds or 0), duration(finding.limit or 0)
    match finding.state:
        case State.UNKNOWN:
            return f"unknown: {finding.detail}"
        case State.OVERDUE if finding.detail:
            return f"overdue: no tick of `{finding.detail}` arrived, due {age} ago (limit {limit})"
        case State.OVERDUE:
            return f"overdue: no success for {age} (limit {limit})"
        case State.FAILING:
            return f"failing: {_failure(finding, age, limit)}"
        case State.STALLED:
            return f"stalled: no checkpoint for {age} (limit {limit})"
        case State.NEW:
            return "new: it has not succeeded yet"
        case State.PAUSED | State.WAITING | State.STARVED if finding.expired:
            return f"{finding.state}: its tick expired, with no run for {age} (limit {limit})"
        case State.PAUSED if finding.seconds is not None:
            return f"paused, with work waiting for {age} (limit {limit})"
        case State.PAUSED | State.OK:
            return str(finding.state)
        case _:
            return f"{finding.state} for {age} (limit {limit})"


def describe_pause(pause: Pause, now: float) -> str:
    what = {Scope.ALL: "Everything", Scope.TASK: "The task"}.get(Scope(pause.scope))
    why = f": {pause.reason.rstrip('.')}" if pause.reason else ""
    left = duration(pause.ends_at - now)
    return f"{what or f'`{pause.name}`'} is paused by {pause.actor} for another {left}{why}."


def heartbeat_at(holder: Call) -> float:
    return holder.hold.held_until - holder.options.lease_ttl


def task_and_job(call: Call) -> str:
    return with_job(call.task, call.job.name)


def describe_holder(lease: str, holder: Call, now: float) -> str:
    where = f"{task_and_job(holder)} on {holder.hold.host}"
    held_until = holder.hold.held_until
    if holder.hold_expired(now):
        return f"The hold of `{lease}` by {where} expired {duration(now - held_until)} ago."
    held_for = now - holder.hold.started_at
    held = "held shared" if lease in holder.shared else "held"
    parts = [
        f"`{lease}` is {held} by {where} for {duration(held_for)}",
        f"heartbeat {duration(now - heartbeat_at(holder))} ago",
        f"no checkpoint for {duration(now - holder.hold.checkpoint_at)}"
        if holder.hold.checkpoint_at
        else "",
    ]
    return ", ".join(filter(None, parts)) + "."


def describe_holders(held: Iterable[tuple[str, Call]], now: float, most: int) -> Iterator[str]:
    """Plain holds first, and of each kind the expired ones. One sentence counts the rest."""
    ordered = sorted(held, key=lambda h: (h[0] in h[1].shared, not h[1].hold_expired(now)))
    yield from (describe_holder(lease, holder, now) for lease, holder in ordered[:most])
    if rest := ordered[most:]:
        kind = "shared hold" if all(lease in call.shared for lease, call in rest) else "hold"
        names = list(dict.fromkeys(f"`{lease}`" for lease, _ in rest))
        others = " and others" if names[_MOST_LISTED:] else ""
        listed = ", ".join(names[:_MOST_LISTED])
        yield f"And {plural(len(rest), f'more {kind}')} of {listed}{others}."


def _details(status: Status, task: TaskStatus, now: float) -> Iterator[str]:
    facts, worst = task.facts, task.findings[0]
    job, name = task.job_of(worst), task.job_name(worst)
    if name:
        yield f"This concerns `{name}`."
    own = [f for f in task.findings if f.severity and task.job_of(f).id == job.id]
    for state in (state for state in State if state not in (State.UNKNOWN, State.PAUSED)):
        other = next((finding for finding in own if finding.state == state), worst)
        if other.state != worst.state:
            yield f"Also {summary(other)}."
    known = next((state for state in facts.job_states if state.job.id == job.id), None)
    if name and known and known.succeeded_at:
        yield f"Last success {duration(now - known.succeeded_at)} ago."
    elif facts.last_success_at:
        whose = " of any job" if name else ""
        yield f"Last success{whose} {duration(now - facts.last_success_at)} ago."
    elif worst.state != State.NEW:
        yield "No success on record."

    for schedule in task.missed_schedules(now)[:_MOST_LISTED] if not worst.severity else ():
        late = duration(now - (schedule.due_at or now))
        yield f"A tick of `{schedule.name}` was due {late} ago, and has not arrived."

    at = situation_of(status, task)
    yield from (describe_pause(pause, now) for pause in at.pauses[:_MOST_LISTED])
    own_first = sorted(at.holders, key=lambda held: held[1].job.id != job.id)
    yield from describe_holders(own_first, now, _MOST_LISTED)
    yield from _watched_runs(task, now) if facts.spec.watched else ()
    yield from islice(progress_sentences(facts, now), _MOST_LISTED)
    if at.waits:
        yield from _why_it_waits(status, at, now)
    if facts.streak and (at.waits or not name):
        yield from _earlier_blockers(task, {holder.task for _, holder in at.holders}, now)


def _watched_runs(task: TaskStatus, now: float) -> Iterator[str]:
    if task.facts.unguarded:
        yield "It is no longer watched, so its runs are not seen."
        return
    yield "It is watched: it takes no lease, and nothing holds it back."
    for run in sorted(task.facts.holds, key=lambda call: call.hold.started_at)[:_MOST_LISTED]:
        began, heard = duration(now - run.hold.started_at), duration(now - heartbeat_at(run))
        where = f"{run.hold.host}, pid {run.hold.pid}"
        yield f"A run began {began} ago on {where}, heartbeat {heard} ago."


def _other_jobs(task: TaskStatus) -> Iterator[str]:
    first = task.job_of(task.findings[0]).id
    others = [finding for finding in task.troubles() if task.job_of(finding).id != first]
    for finding in others[:_MOST_JOBS]:
        name = task.job_name(finding)
        yield f"Also{f' `{name}`' if name else ''} {summary(finding)}."
    if more := len(others[_MOST_JOBS:]):
        yield f"And {plural(more, 'more bad job')}: `maintenance status --format json` has all."


def _why_it_waits(status: Status, at: Situation, now: float) -> Iterator[str]:
    task, facts = at.task, at.task.facts
    window = window_from(facts.spec.options.window)
    if window and not window.is_open(now):
        yield f"Its window opens in {duration(window.next_change(now) - now)}."
    yield from _reason(at, now)
    yield from _rates(at, now)

    calls = sum(wait.calls for wait in at.waits)
    if expired := sum(wait.expired_ticks for wait in at.waits):
        yield f"{plural(expired, 'tick')} expired without running. The next takes the place."
    if not (calls or expired):
        yield "No call is queued: the last one gave up or expired, and nothing has run since."
    elif calls > 1:
        yield f"{plural(calls, 'call')} wait."
    for schedule, names in list(facts.splitting_headers.items())[:_MOST_LISTED]:
        listed = ", ".join(f"`{name}`" for name in names[:_MOST_LISTED])
        yield (
            f"Ticks{f' of `{schedule}`' if schedule else ''} pile up, because they differ in the "
            f"header {listed} and nothing else. If it identifies nothing, add it to IGNORE_HEADERS."
        )
    for lease, waiter, ahead in places_of(status, task.name, at.leases):
        if ahead:
            more = " and others" if len(ahead) > _MOST_LISTED else ""
            yield f"Ahead of it for `{lease.name}`: {', '.join(ahead[:_MOST_LISTED])}{more}."
        if waiter.call.stage == Stage.GRANTED:
            yield f"`{lease.name}` is granted to it, and its wake is on the way."


def _earlier_blockers(task: TaskStatus, holding: set[str], now: float) -> Iterator[str]:
    streak = task.facts.streak
    costs = streak.costs_at(now) if streak else {}
    present = (streak.blocked_by or streak.reason) if streak and streak.charged_from else None
    earlier = [
        name for name in costs if name not in holding and name != present and costs[name] >= 1
    ]
    worst = sorted(earlier, key=costs.__getitem__, reverse=True)[:_MOST_LISTED]
    if worst:
        listed = "; ".join(f"{name}, {duration(costs[name])}" for name in worst)
        yield f"Earlier blocker{'s' if len(worst) > 1 else ''}: {listed}."


def _reason(at: Situation, now: float) -> Iterator[str]:
    if restored := at.task.facts.restored:
        calls = plural(restored, "call")
        yield f"{calls} came back with a restored backup, and may have run since."
    elif at.awaits_rate_limit:
        yield "Its wake awaits the task's rate_limit, or a worker on its queue."
    elif at.reason in _REASONS:
        yield _REASONS[at.reason]
    elif at.deferred_itself:
        yield f"It deferred itself: {at.reason}."
        if retry_at := min((w.asleep_until for w in at.waits if w.asleep_until), default=None):
            yield f"It tries again in {duration(retry_at - now)}, at {local(retry_at)}."


def _rates(at: Situation, now: float) -> Iterator[str]:
    if call := at.throttled:
        whose = "It" if call.job.id == at.job.id else "A call of its task that is ahead of it"
        yield f"{whose} {describe_rate_wait(call, now)}."
    uses = {lease.name: lease.rate.used for lease in at.leases if lease.rate}
    rates = [(name, rate) for name in at.lease_set if (rate := config().rate_of(name))]
    for name, rate in rates[:_MOST_LISTED]:
        yield describe_rate(name, rate, uses.get(name))


def _failure(finding: Finding, age: str, limit: str) -> str:
    detail = finding.detail
    if finding.retrying:
        error = f", last after {detail}" if detail else ""
        return f"it has retried without success for {age} (limit {limit}){error}"
    if detail.startswith(REPORTED):
        return f"its last run reported `{detail.removeprefix(REPORTED)}` {age} ago"
    how = "was" if detail in (Result.LOST, RELEASED) else "raised"
    return f"its last run {how} {detail} {age} ago"
