"""Makes a scenario from the status, the queue, the schedules and history."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

from maintenance.conf import config
from maintenance.rules.calls import Call, Kind
from maintenance.rules.stages import Stage
from maintenance.status.current import Status, TaskStatus
from maintenance.store import calls as stored_calls
from maintenance.store import database, recent_runs

from .paces import History
from .scenario import Doubt, Scenario, groups_of, job_label
from .series import SeriesReader, make_twins


class Limits(NamedTuple):
    """How much one forecast may read and play. Past one of these, it says what it has left out."""

    schedules: int
    parked_calls: int
    runs: int  # searched for the history of rare jobs
    effort: float  # for each day: see `simulation`


#: Enough for about a second of simulation, and for a thirtieth of one.
COMMAND = Limits(schedules=2000, parked_calls=2000, runs=200_000, effort=40_000)
PAGE = Limits(schedules=200, parked_calls=200, runs=20_000, effort=1_000)


@database.status.kept_open()
def read_scenario(
    status: Status, seconds: float, limits: Limits, leases: Collection[str] | None = None
) -> tuple[Scenario, list[str]]:
    """With `leases`, only what can affect those. Also returns a sentence for each omission."""
    now = status.now or 0
    reader = SeriesReader(now, seconds, limits.schedules)
    # A watched task takes no lease, and so neither waits nor makes anyone wait.
    tasks = [task for task in status.tasks if not task.facts.spec.watched]
    claims = {c.id: c for lease in status.leases for c in (*lease.holders, *lease.waiters)}
    # Only a schedule's arguments tell which leases these take, so none can be ruled out before.
    series = reader.read([task for task in tasks if not task.facts.spec.fixed])
    group = groups_of(
        chain(
            (one.tick.leases for one in series),
            (call.leases for call in claims.values()),
            (task.usual_leases for task in tasks),
            (wait.lease_set for task in tasks for wait in task.facts.waits),
        )
    )
    groups = {*group.values()} if leases is None else {group.get(lease) for lease in leases}

    def matters(lease_set: tuple[str, ...]) -> bool:
        return bool(lease_set) and group[lease_set[0]] in groups

    series = [one for one in series if matters(one.tick.leases)]
    series += reader.read([task for task in tasks if matters(task.usual_leases)])
    waiting = [task for task in tasks if any(matters(w.lease_set) for w in task.facts.waits)]
    present = _with_parked(waiting, claims, limits.parked_calls)
    calls = [call for call in present if matters(call.leases)]
    make_twins(calls, series)
    every = [*calls, *(one.tick for one in series)]
    history, rate_of = History(every, limits.runs), cache(config().rate_of)
    rated = list({lease for call in every for lease in call.leases if rate_of(lease)})

    work_left, unread = {}, _unread(waiting, present)
    doubts = [*reader.doubts, *_doubts(status, calls, unread)]
    if history.is_cut:
        doubts.append(((), Doubt(now, "recent calls have stepped aside too often to read")))
    for call in (call for call in calls if call.stage == Stage.RUNNING or call.yielded):
        left = history.work_left(call, now)
        if isinstance(left, Doubt):
            doubts.append((call.leases, left))
        if left is not None:
            work_left[call.id] = 0 if isinstance(left, Doubt) else left
    latest_first = sorted(doubts, key=lambda entry: entry[1], reverse=True)
    scenario = Scenario(
        now=now,
        end=now + seconds,
        slots=cache(config().slots_of),
        rates=rate_of,
        start_logs=recent_runs.start_logs(rated),
        series=[one._replace(succeeded_at=history.succeeded_at(one.tick.job.id)) for one in series],
        calls=calls,
        streaks={task.name: task.facts.streak for task in tasks if task.facts.streak},
        pauses=[*status.past_pauses, *status.pauses],
        paces=history.paces(),
        work_left=work_left,
        unread=unread,
        doubts={lease: doubt for own, doubt in latest_first for lease in own or [""]},
    )
    return scenario, reader.omissions


def _with_parked(tasks: list[TaskStatus], claims: dict[str, Call], limit: int) -> list[Call]:
    """The claims, and the first of the calls further back. They are copies, free to be changed."""
    claiming = Counter(call.task for call in claims.values() if call.in_streak)
    more = [
        task.name
        for task in tasks
        if sum(wait.calls + wait.expired_ticks for wait in task.facts.waits) > claiming[task.name]
    ]
    # A call that has moved back since the status was read stays as the status has it.
    parked = {call.id: call for call in stored_calls.further_back(more, limit)}
    return [call.copy() for call in (parked | claims).values()]


def _unread(tasks: list[TaskStatus], calls: list[Call]) -> Counter[str]:
    waiting = Counter[str]()
    for wait in (wait for task in tasks for wait in task.facts.waits):
        waiting[wait.job.id if wait.job else ""] += wait.calls + wait.expired_ticks
    return waiting - Counter(call.job.id for call in calls if call.in_streak)


def _doubts(
    status: Status, calls: list[Call], unread: Counter[str]
) -> Iterator[tuple[tuple[str, ...], Doubt]]:
    """Each with the leases that it concerns, or none if that could be any."""
    now, read = status.now or 0, {call.job.id for call in calls if call.in_streak}
    if status.refusal:
        yield (), Doubt(now, "the database would refuse writes")
    for task in (task for task in status.tasks if not task.facts.spec.watched):
        if task.facts.error and not status.refusal:
            yield task.usual_leases, Doubt(now, f"the state of {task.name} is unknown")
        for wait in task.facts.waits:
            if wait.job and wait.job.id in unread and wait.job.id not in read:
                yield wait.lease_set, Doubt(now, f"{task.name} has too many parked calls")
    for call in calls:
        if call.stage == Stage.LAPSED and call.kind != Kind.INLINE:
            yield call.leases, Doubt(now, f"no worker has taken the wake of {job_label(call)}")
