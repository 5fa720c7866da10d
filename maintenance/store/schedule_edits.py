"""Stores edits of schedules, each in one transaction with what it does to ticks and jobs."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from maintenance.rules import backlog, job_states, streaks, ticks
from maintenance.rules.calls import Call, Kind, schedule_key
from maintenance.rules.jobs import Job, JobKind
from maintenance.rules.records import JobState, Streak, StreakEnd
from maintenance.rules.schedule_edits import Edit
from maintenance.rules.schedules import ScheduleState
from maintenance.rules.stages import WAITING, Stage

from . import alerts, schedule_rows
from .batching import batches
from .rows import UNSTARTED_STAGES, names_from
from .schedule_rows import COLUMNS, TABLE
from .session import marks
from .sweeping import BATCH
from .transactions import Transaction, decide

#: Gives a parked tick's twin key under another schedule name, from its message's metadata.
TwinKey = Callable[[Call, str, str], str]


class Resend(NamedTuple):
    """A parked tick was dropped, and one has to be sent as the schedule now is."""

    state: ScheduleState
    app: str


def apply(
    edits: Sequence[Edit], lease_sets: Mapping[str, tuple[str, ...]], twin_key: TwinKey
) -> list[Resend]:
    """`lease_sets` are by job id. An edit that another process has stored first is skipped."""

    def store(batch: Sequence[Edit]) -> list[Resend]:
        return decide(lambda tx: _Batch(tx, lease_sets, twin_key).store(batch))

    return [resend for batch in batches(edits, BATCH) for resend in store(batch)]


class _Batch:
    def __init__(
        self, tx: Transaction, lease_sets: Mapping[str, tuple[str, ...]], twin_key: TwinKey
    ) -> None:
        self._tx, self._decision, self._session = tx, tx.decision, tx.session
        self._lease_sets, self._twin_key = lease_sets, twin_key
        self._resends: list[Resend] = []
        #: By job id: the task and job that its record has passed to.
        self._handed_on: dict[str, tuple[str, Job]] = {}

    def store(self, batch: Sequence[Edit]) -> list[Resend]:
        names = {state.name for edit in batch for state in edit if state}
        stored = schedule_rows.read(self._session, names)
        edits = [current for edit in batch if (current := _on_top_of(edit, stored))]
        parked = self._parked_ticks(names)
        saved = []
        for before, after in edits:
            if before and after:
                own = [
                    t for t in parked if (t.task, t.origin.schedule) == (before.task, before.name)
                ]
                after = self._follow_with_ticks(before, after, own)  # noqa: PLW2901
            saved += [after] if after else []
        self._session.delete(TABLE, "name", [before.name for before, _ in edits if before])
        schedule_rows.write(self._session, saved, COLUMNS[1:])
        for edit in edits:
            self._follow_with_job(*edit)
        if self._handed_on:
            alerts.note_cleared(self._session, list(self._handed_on))
            self._hand_on_runs()
        self._close_streaks(edits, parked)
        return self._resends

    def _parked_ticks(self, schedules: set[str]) -> list[Call]:
        # Not those that have stepped aside: no edit stops work under way.
        return self._decision.calls.adopt(
            self._tx.reader.where(
                f"c.kind = '{Kind.TICK}' AND c.stage IN ({UNSTARTED_STAGES}) AND NOT c.yielded "
                f"AND c.schedule IN ({marks(schedules)})",
                *schedules,
            )
        )

    def _follow_with_ticks(
        self, before: ScheduleState, after: ScheduleState, own: list[Call]
    ) -> ScheduleState:
        decision = self._decision
        if before.one_off:  # its tick is its only one, whatever becomes of the row
            return after
        if before.off_at and not after.off_at:
            if before.is_lapsed(decision.now) or (after.arrived_at or 0) > before.off_at:
                ticks.discard_suspended(decision, own)
            else:
                self._reopen_streak(before.task, before.off_at, own)
                ticks.resume(decision, own)
            own = [t for t in own if t in decision.calls and t.stage != Stage.DROPPED]
        if before.call and (before.call, before.route) != (after.call, after.route):
            sent = [tick for tick in own if tick.has_message]
            ticks.supersede(decision, own, after.task, after.name, after.job)
            if sent:
                # Owed until it arrives, so that a failure to send it shows.
                after = after._replace(due_by=min(after.due_by or decision.now, decision.now))
                self._resends.append(Resend(after, sent[0].origin.app))
        elif before.name != after.name:
            for tick in own:
                self._rename(tick, after.name)
        if after.off_at and not before.off_at:
            ticks.suspend(decision, own)
        return after

    def _rename(self, tick: Call, name: str) -> None:
        sql = "SELECT metadata FROM maintenance_message WHERE call_id = %s"
        twin = tick.origin.twin if tick.has_message else schedule_key(tick.task, name)
        for (metadata,) in self._session.select(sql, tick.id):
            twin = self._twin_key(tick, metadata, name) if metadata else twin
        tick.origin = tick.origin._replace(schedule=name, twin=twin)

    def _reopen_streak(self, task: str, off_at: float, own: list[Call]) -> None:
        """Take back from history the streak that ended when the schedule went off."""
        if self._decision.streaks.get(task):
            return
        for (
            key,
            leases,
            opened_at,
            ended_at,
            count,
            max_wait,
            longest,
            costs,
        ) in self._session.select(
            "SELECT id, lease_set, opened_at, ended_at, count, max_wait, longest_wait, costs "
            "FROM maintenance_paststreak WHERE task = %s AND ended_at >= %s AND id = "
            "(SELECT MAX(id) FROM maintenance_paststreak WHERE task = %s) "
            f"AND how = '{StreakEnd.DISABLED}'",
            *(task, off_at, task),
        ):
            waits = (tick.wait.deferred_since for tick in own if tick.wait)
            streak = Streak(
                task=task,
                opened_at=opened_at,
                since=min(waits, default=opened_at),
                latest=ended_at,
                count=count,
                lease_set=names_from(leases),
                max_wait=max_wait,
                longest_wait=longest,
                costs=json.loads(costs),
            )
            self._decision.streaks.put(task, streak)
            self._session.delete("maintenance_paststreak", "id", [key])

    def _close_streaks(self, edits: list[Edit], parked: list[Call]) -> None:
        waited = {tick.task for tick in parked if tick.wait and tick.stage not in WAITING}
        for task in {b.task for b, a in edits if b and a and a.off_at and not b.off_at}:
            # A streak also stays open after a failed run, when there is no tick to suspend.
            if self._decision.streaks.get(task) and (
                task in waited or not self._is_on("task", task)
            ):
                streaks.close(self._decision, task, StreakEnd.DISABLED)

    def _follow_with_job(self, before: ScheduleState | None, after: ScheduleState | None) -> None:
        """Give the job a state for calls sent by hand to find, and its former self's record."""
        job = after.job if after and not after.off_at else None
        changes, now = self._decision.changes.job_states, self._decision.now
        former = None
        replaced = after is None or (job and before and job.id != before.job_id)
        if before and before.job_id and replaced and not self._is_on("job_id", before.job_id):
            former = self._decision.find_job_state(before.job_id)
            # A one-off's row may be used again for unrelated work, so its failure does not move.
            if former and former.failed_at and (job is None or before.one_off):
                changes[before.job_id], former = replace(former, succeeded_at=None), None
            else:
                changes[before.job_id] = None
                self._handed_on |= {before.job_id: (after.task, job)} if after and job else {}
        if not (after and job):
            return
        state, leases = self._decision.find_job_state(job.id), self._lease_sets.get(job.id)
        if state is None and (former or (job.kind == JobKind.SCHEDULED and leases is not None)):
            state = JobState(job=job, task=after.task, lease_set=leases or (), seen_at=now)
        if state:
            afresh = bool(before and before.is_lapsed(now))
            changes[job.id] = job_states.carried_on(replace(state, job=job), former, afresh=afresh)

    def _hand_on_runs(self) -> None:
        """A run under way counts as if it had ended just before the edit."""
        calls, jobs = self._decision.calls, self._handed_on
        running = f"c.stage = '{Stage.RUNNING}' AND c.job_id IN ({marks(jobs)})"
        for call in calls.adopt(self._tx.reader.where(running, *jobs)):
            task, job = jobs[call.job.id]
            # A call behind it in the old job needs it to end as one of that job.
            if task == call.task and not self._tx.reader.backlog(backlog.job_key(call), 1):
                calls.load(call.leases)
                call.job = job

    def _is_on(self, column: str, value: str) -> bool:
        """Whether any enabled schedule has this task or job, with the edits stored."""
        sql = f"SELECT 1 FROM {TABLE} WHERE {column} = %s AND off_at IS NULL AND row_id IS NOT NULL"
        return bool(self._session.select(f"{sql} LIMIT 1", value))


def _on_top_of(edit: Edit, stored: Mapping[str, ScheduleState]) -> Edit | None:
    """The edit with any tick or success since it was worked out. None if it is out of date."""
    before, after = edit
    if before is None:
        found = stored.get(after.name) if after else None
        if after and found and found.timing is None:
            return Edit(None, after._replace(arrived_at=found.arrived_at))
        return None if found and after and found.row_id == after.row_id else edit
    found = stored.get(before.name)
    # Up to `off_at`, the fields are those that only edits write.
    edited = ScheduleState._fields.index("off_at") + 1
    if found is None or found[:edited] != before[:edited]:
        return None
    if after and (found.arrived_at, found.settled_at) != (before.arrived_at, before.settled_at):
        after = after._replace(
            arrived_at=found.arrived_at, settled_at=found.settled_at, first_due_at=None, due_by=None
        )
    return Edit(before, after)
