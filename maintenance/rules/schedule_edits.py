"""Follows each schedule through edits, renames and re-syncs, so that what it owes goes with it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from .schedules import RETURN_SECONDS, Schedule, ScheduleState, owed_at, period_after


class Edit(NamedTuple):
    """One schedule's stored state, before and after a change."""

    before: ScheduleState | None  # it may have another name
    after: ScheduleState | None


class Moment(NamedTuple):
    """When edits are being looked at."""

    now: float
    edited_at: float  # when the changes that are not stored yet are taken to have been made
    read_timing: Callable[[str], Schedule]  # from `Schedule.timing`


def is_current(schedule: Schedule, state: ScheduleState | None) -> bool:
    """Whether the stored state is that of this row, with this timing."""
    if state is None or state.row_id != schedule.id:
        return False
    if not schedule.enabled:
        return state.off_at is not None
    return (
        state.off_at is None
        and state.timing == schedule.timing
        and state.task == schedule.task
        and _unsent_since(schedule) <= (state.watched_since or 0)
    )


def edits(
    schedules: Sequence[Schedule], known: Mapping[str, ScheduleState], moment: Moment
) -> Iterator[tuple[ScheduleState | None, ScheduleState]]:
    """The states before and after: of each schedule in turn, then of those that were deleted."""
    earlier = _predecessors(schedules, known, moment.now)
    for schedule in schedules:
        before = old = earlier.get(schedule.name)
        own = known.get(schedule.name)
        if old and own and own.timing is None and (own.arrived_at or 0) > (old.arrived_at or 0):
            # A tick has arrived under the new name already.
            old = old._replace(arrived_at=own.arrived_at, first_due_at=None, due_by=None)
        yield before, _state_of(schedule, old, moment)
    taken = {state.name for state in earlier.values()} | {s.name for s in schedules}
    for state in known.values():
        if state.name not in taken and state.timing is not None:
            off_at = state.off_at or moment.edited_at
            yield state, state._replace(row_id=None, off_at=off_at)


def _predecessors(
    schedules: Sequence[Schedule], known: Mapping[str, ScheduleState], now: float
) -> dict[str, ScheduleState]:
    """By name, the state that each schedule carries on from."""
    free = {name: state for name, state in known.items() if state.timing is not None}
    found: dict[str, ScheduleState] = {}
    by_row = {state.row_id: state for state in free.values()}
    present = {(schedule.name, schedule.call) for schedule in schedules}
    for schedule in schedules:
        # An id alone will not do: a table that was emptied may give it out again.
        old = by_row.get(schedule.id)
        renamed = old and old.task == schedule.task and (old.name, old.call) not in present
        if old and (old.name == schedule.name or renamed):
            found[schedule.name] = free.pop(old.name)
    for schedule in schedules:
        if schedule.name not in found and schedule.name in free:
            found[schedule.name] = free.pop(schedule.name)
    _match_by_call(schedules, found, list(free.values()), now)
    for schedule in schedules:
        if (own := known.get(schedule.name)) and own.timing is None:
            found.setdefault(schedule.name, own)
    return found


def _match_by_call(
    schedules: Sequence[Schedule],
    found: dict[str, ScheduleState],
    unclaimed: list[ScheduleState],
    now: float,
) -> None:
    """A new schedule carries on from a deleted or disabled one that sent the same call."""

    def may_return(state: ScheduleState) -> bool:
        return bool(state.call) and not (state.one_off or state.is_lapsed(now))

    deleted = {state.call: state for state in unclaimed if may_return(state)}
    off = (s.name for s in schedules if not s.enabled and s.name in found)
    disabled = {found[name].call: name for name in off if may_return(found[name])}
    for schedule in (s for s in schedules if s.enabled and not s.one_off):
        own = found.get(schedule.name)
        # A script may create the new row before it deletes the old one.
        if schedule.call in deleted and (own is None or _is_fresh(own, now)):
            found[schedule.name] = deleted.pop(schedule.call)
        elif schedule.call in disabled and own is None:
            found[schedule.name] = found.pop(disabled.pop(schedule.call))


def _is_fresh(state: ScheduleState, now: float) -> bool:
    untouched = state.arrived_at is None and state.due_by is None and state.off_at is None
    return untouched and now - (state.watched_since or 0) <= RETURN_SECONDS


def _state_of(schedule: Schedule, old: ScheduleState | None, moment: Moment) -> ScheduleState:
    if old is None or old.timing is None:
        old = _first_seen(schedule, old, moment.now)
    elif not old.timing and old.off_at is None:
        # Taking the timing for the same keeps what was late before the upgrade late.
        old = old._replace(timing=schedule.timing, one_off=schedule.one_off, row_id=schedule.id)
    state = old._replace(name=schedule.name, row_id=schedule.id)
    if not schedule.enabled:
        # The rest stays as it was, to be compared with what comes back.
        return state._replace(off_at=old.off_at or moment.edited_at)
    if not is_current(schedule, old):
        state = _counted_anew(schedule, state, moment)
    if schedule.call:
        same_job = old.call in ("", schedule.call)
        kind = old.job_kind if same_job else ""
        state = state._replace(call=schedule.call, route=schedule.route, job_kind=kind)
    return state


def _first_seen(schedule: Schedule, old: ScheduleState | None, now: float) -> ScheduleState:
    state = old or ScheduleState(schedule.name, schedule.task)
    arrived_at, since = state.arrived_at, schedule.changed_at
    if arrived_at:
        since = max(min(arrived_at, since), _unsent_since(schedule))
    elif schedule.sent_at:
        # Nothing is stored about this schedule, so beat's record is all there is.
        since = arrived_at = min(now, schedule.sent_at)
    return state._replace(
        task=schedule.task,
        timing=schedule.timing,
        one_off=schedule.one_off,
        row_id=schedule.id,
        watched_since=since,
        arrived_at=arrived_at,
        off_at=None if schedule.enabled else now - 2 * RETURN_SECONDS,
    )


def _counted_anew(schedule: Schedule, old: ScheduleState, moment: Moment) -> ScheduleState:
    """The state after an edit that may move beat's next tick."""
    unsent_since = 0 if schedule.sent_at else min(schedule.changed_at, moment.now)
    known_since = min(old.watched_since or 0, moment.now)
    edited_at = max(moment.edited_at, old.off_at or 0, known_since, unsent_since)
    if schedule.sent_at is None:
        since = max(edited_at, schedule.changed_at)
    elif schedule.every and schedule.starts_at is None and not schedule.one_off:
        # Beat goes on from the last tick that it sent, or sends one at once.
        since = max(edited_at - schedule.every, min(schedule.sent_at, moment.now))
    else:
        since = edited_at
    state = old._replace(
        task=schedule.task,
        timing=schedule.timing,
        one_off=schedule.one_off,
        watched_since=since,
        off_at=None,
        first_due_at=None,
        due_by=None,
    )
    if old.is_lapsed(edited_at):
        return state
    ended_at = old.off_at or edited_at
    due = owed_at(moment.read_timing(old.timing) if old.timing else schedule, old, ended_at)
    if due is None:
        return state
    if due <= ended_at:  # missed already
        return state._replace(due_by=due)

    time_off = edited_at - ended_at
    first_due_at = (old.first_due_at or due) + time_off
    # The first edit may set a later start. After that, only a longer period moves the limit.
    limit = old.due_by + time_off if old.due_by else owed_at(schedule, state, edited_at) or inf
    limit = max(limit, period_after(schedule, first_due_at))
    return state._replace(first_due_at=first_due_at, due_by=limit) if limit < inf else state


def _unsent_since(schedule: Schedule) -> float:
    """Until beat has sent a schedule, every save makes it count anew."""
    counts = schedule.sent_at is None and schedule.starts_at is None and schedule.at is None
    return schedule.changed_at if counts else 0
