"""Between the rules' records and their rows."""

import json
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

from maintenance.rules.calls import Call, Distant, Kind, Nesting, Origin, Wait, Wake
from maintenance.rules.jobs import Job
from maintenance.rules.options import options_from, options_text
from maintenance.rules.progress import Progress
from maintenance.rules.rates import StartLog
from maintenance.rules.records import Baseline, JobState, Shares, Streak
from maintenance.rules.stages import CLAIMING, TRANSITIONS, WAITING, Stage, Throttled

from .session import Row

_STATES = {state.stage: (state, [f.name for f in fields(state)]) for state in TRANSITIONS}
_PARTS = ("job", "origin", "nesting", "wait", "wake", "state", "distant", "progress")
_OWN_FIELDS = (*(field.name for field in fields(Call) if field.name not in _PARTS), "stage")
_JOB_FIELDS = tuple(f"job_{name}" for name in Job._fields)
_CALL_FIELDS = (
    *(*_OWN_FIELDS, *_JOB_FIELDS),
    *(*Origin._fields, *Nesting._fields, *Wait._fields, *Wake._fields, *Progress._fields),
    *dict.fromkeys(name for _, names in _STATES.values() for name in names),
)
CALL_COLUMNS = ", ".join(f"c.{name}" for name in _CALL_FIELDS)
CLAIMING_STAGES, WAITING_STAGES, UNSTARTED_STAGES = (
    ", ".join(f"'{stage}'" for stage in sorted(stages))
    for stages in (CLAIMING, WAITING, WAITING | {Stage.STANDBY, Stage.SUSPENDED})
)
_STREAK_FIELDS = tuple(field.name for field in fields(Streak))
STREAK_COLUMNS = ", ".join(("task_name", *_STREAK_FIELDS[1:]))
_JOB_STATE_FIELDS = tuple(field.name for field in fields(JobState))[1:]
JOB_STATE_COLUMNS = ", ".join((*Job._fields, *_JOB_STATE_FIELDS))


@lru_cache(maxsize=1024)
def names_from(text: str) -> tuple[str, ...]:
    return tuple(json.loads(text))


@lru_cache(maxsize=1024)
def _names_text(names: tuple[str, ...]) -> str:
    return json.dumps(names)


def _picker(names: Iterable[str]) -> Callable[[Row], Any]:
    """Takes these columns from a row, as a tuple."""
    positions = [_CALL_FIELDS.index(name) for name in names]
    return itemgetter(*positions) if len(positions) > 1 else lambda row: [row[n] for n in positions]


_job, _origin, _nesting, _wait, _wake = (
    _picker(names)
    for names in (_JOB_FIELDS, Origin._fields, Nesting._fields, Wait._fields, Wake._fields)
)
_progress, _rated_leases = _picker(Progress._fields), _picker(["rated_leases"])
_distant = _picker(Distant._fields)
_own_values = attrgetter(*_OWN_FIELDS)
_state_values = {stage: _picker(names) for stage, (_, names) in _STATES.items()}


def call_from(row: Row) -> Call:
    own = dict(zip(_OWN_FIELDS, row, strict=False))
    stage, wait, progress = own.pop("stage"), _wait(row), _progress(row)
    own["kind"], own["options"] = Kind(own["kind"]), options_from(own["options"])
    own["lease_set"], own["shared"] = names_from(own["lease_set"]), names_from(own["shared"])
    state = _STATES[stage][0](*_state_values[stage](row))
    if isinstance(state, Throttled):
        state = replace(state, rated_leases=names_from(*_rated_leases(row)))
    return Call(
        **own,
        job=Job(*_job(row)),
        origin=Origin(*_origin(row)),
        nesting=Nesting(*map(names_from, _nesting(row))),
        wait=wait[0] and Wait(*wait),
        wake=Wake(*_wake(row)),
        state=state,
        distant=Distant(*_distant(row)) if stage == Stage.READY and _distant(row)[0] else None,
        progress=None if progress[0] is None else Progress(*progress),
    )


def call_row(call: Call) -> dict[str, object]:
    """The columns that apply to it. The others are NULL."""
    row = dict(zip(_OWN_FIELDS, _own_values(call), strict=True))
    row.update(kind=call.kind.value, stage=call.stage.value)
    row.update(options=options_text(call.options), lease_set=_names_text(call.lease_set))
    row.update(shared=_names_text(call.shared))
    row.update(zip(_JOB_FIELDS, map(str, call.job), strict=True))
    row.update(zip(Origin._fields, call.origin, strict=True))
    row.update(zip(Nesting._fields, map(_names_text, call.nesting), strict=True))
    row.update(zip(Wait._fields, call.wait or (), strict=False))
    row.update(zip(Wake._fields, call.wake, strict=True))
    row.update(zip(Distant._fields, call.distant or (), strict=False))
    for name in _STATES[call.stage][1]:
        row[name] = column_value(getattr(call.state, name))
    return {name: value for name, value in row.items() if value is not None}


def streak_from(row: Row) -> Streak:
    values = dict(zip(_STREAK_FIELDS, row, strict=True))
    values.update(lease_set=names_from(values["lease_set"]), costs=json.loads(values["costs"]))
    baselines, debts, *_ = json.loads(values.pop("shares"))
    shares = Shares({lease: Baseline(*kept[:2]) for lease, kept in baselines.items()}, debts)
    return Streak(**values, shares=shares)


def streak_row(streak: Streak) -> dict[str, object]:
    row = {name: column_value(getattr(streak, name)) for name in _STREAK_FIELDS[1:]}
    return {"task_name": streak.task, **row}


def start_log_from(row: Row) -> StartLog:
    return StartLog(tuple(map(tuple, json.loads(row[0]))), row[1])


def job_state_from(row: Row) -> JobState:
    values = dict(zip(_JOB_STATE_FIELDS, row[3:], strict=True))
    values["lease_set"] = names_from(values["lease_set"])
    return JobState(job=Job(*row[:3]), **values)


def job_state_row(state: JobState) -> dict[str, object]:
    values = {**state.job._asdict(), **{name: getattr(state, name) for name in _JOB_STATE_FIELDS}}
    return {name: column_value(value) for name, value in values.items()}


def column_value(value: Any) -> object:
    if isinstance(value, str):
        return str(value)  # drivers do not agree on how to send a StrEnum
    return json.dumps(value) if isinstance(value, tuple | dict) else value
