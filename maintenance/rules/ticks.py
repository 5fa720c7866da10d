"""What becomes of a schedule's parked ticks when it is switched off, comes back or is edited."""

from . import backlog, streaks
from .calls import Call, schedule_key
from .decision import Decision
from .endings import cancel, drop, join, keep_place
from .jobs import Job
from .records import Streak, StreakEnd
from .schedules import RETURN_SECONDS
from .stages import Expired, Ready, Stage, Standby, Suspended

_EDITED = "its schedule was edited"


def suspend(decision: Decision, ticks: list[Call]) -> None:
    for tick in (tick for tick in ticks if tick.stage != Stage.SUSPENDED):
        if tick.stage == Stage.STANDBY:
            join(decision, tick)
        streaks.note_wait(decision, tick, decision.now)
        decision.calls.move(tick, Suspended(*tick.place, decision.now + RETURN_SECONDS))


def resume(decision: Decision, ticks: list[Call]) -> None:
    for tick in ticks:
        if not isinstance(state := tick.state, Suspended):
            continue
        place = state.joined_at, state.sequence
        running = [twin for twin in decision.calls.twins(tick) if twin.stage == Stage.RUNNING]
        if not tick.has_message:
            decision.calls.move(tick, Expired(*place))
        elif running and tick.wait is None:
            for twin in running:
                twin.amend(has_standby=True)
            decision.calls.move(tick, Standby())
        else:
            decision.calls.move(tick, Ready(*place))
            backlog.file(decision, tick)
        if tick.wait:
            _rejoin_streak(decision, tick, tick.wait.deferred_since)


def _rejoin_streak(decision: Decision, tick: Call, since: float) -> None:
    """Other work of the task may have ended the streak meanwhile, or begun another."""
    now = decision.now
    streak = decision.streaks.get(tick.task) or Streak(
        task=tick.task,
        opened_at=now,
        since=since,
        latest=now,
        count=1,
        lease_set=tick.lease_set,
        max_wait=tick.options.max_wait,
    )
    streak.since = min(streak.since, since)
    decision.streaks.put(tick.task, streak)


def discard_suspended(decision: Decision, ticks: list[Call]) -> None:
    cancel(decision, [tick for tick in ticks if tick.stage == Stage.SUSPENDED], StreakEnd.DISABLED)


def supersede(decision: Decision, ticks: list[Call], task: str, name: str, job: Job | None) -> None:
    """Drop ticks from before an edit. While the task is the same, the next tick has their place."""
    if any(tick.task != task for tick in ticks):
        cancel(decision, ticks, StreakEnd.DISABLED)
        return
    for tick in ticks:
        place = tick
        if tick.stage != Stage.EXPIRED:
            place = keep_place(decision, tick) if tick.in_streak else tick
            drop(decision, tick, _EDITED)
        if place.stage == Stage.EXPIRED:
            place.origin = place.origin._replace(schedule=name, twin=schedule_key(task, name))
            place.job = job or place.job
