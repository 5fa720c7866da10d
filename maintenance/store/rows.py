"""Between the rules' records and their rows."""

import json
from dataclasses import astuple, fields
from functools import lru_cache
from typing import Any

from maintenance.rules.calls import Call, Kind, Nesting, Origin, Wait, Wake
from maintenance.rules.jobs import Job
from maintenance.rules.options import options_from, options_text
from maintenance.rules.records import JobState, Shares, Streak
from maintenance.rules.stages import CLAIMING, TRANSITIONS, WAITING, Stage

from .session import Row

_STATES = {state.stage: (state, [f.name for f in fields(state)]) for state in TRANSITIONS}
_CALL_FIELDS = (
    *("id", "task", "kind", "options", "lease_set", "token"),
    *("has_message", "expires_at", "yielded", "due_at", "stage"),
    *("job_id", "job_kind", "job_name", "arrived_at", "failure", "share", "newcomer"),
    *(*Origin._fields, *Nesting._fields, *Wait._fields, *Wake._fields),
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


def call_from(row: Row) -> Call:
    v = dict(zip(_CALL_FIELDS, row, strict=True))
    state, state_fields = _STATES[v["stage"]]
    return Call(
        id=v["id"],
        task=v["task"],
        kind=Kind(v["kind"]),
        options=options_from(v["options"]),
        lease_set=names_from(v["lease_set"]),
        token=v["token"],
        job=Job(v["job_id"], v["job_kind"], v["job_name"]),
        arrived_at=v["arrived_at"],
        failure=v["failure"],
        share=v["share"],
        newcomer=bool(v["newcomer"]),
        origin=Origin._make([v[name] for name in Origin._fields]),
        nesting=Nesting._make([names_from(v[name]) for name in Nesting._fields]),
        has_message=bool(v["has_message"]),
        expires_at=v["expires_at"],
        yielded=bool(v["yielded"]),
        wait=v["deferred_since"] and Wait(v["deferred_since"], v["waiting_since"]),
        wake=Wake._make([v[name] for name in Wake._fields]),
        due_at=v["due_at"],
        state=state(*[v[name] for name in state_fields]),
    )


def call_row(call: Call) -> dict[str, object]:
    """The columns that apply to it. The others are NULL."""
    row = {
        "id": call.id,
        "task": call.task,
        "kind": call.kind.value,
        "options": options_text(call.options),
        "lease_set": _names_text(call.lease_set),
        "token": call.token,
        "job_id": call.job.id,
        "job_kind": str(call.job.kind),
        "job_name": call.job.name,
        "arrived_at": call.arrived_at,
        "failure": call.failure,
        "share": call.share,
        "newcomer": call.newcomer,
        "has_message": call.has_message,
        "expires_at": call.expires_at,
        "yielded": call.yielded,
        "due_at": call.due_at,
        "stage": call.stage.value,
        **call.origin._asdict(),
        **{name: _names_text(names) for name, names in call.nesting._asdict().items()},
        **(call.wait._asdict() if call.wait else {}),
        **call.wake._asdict(),
        **{name: column_value(getattr(call.state, name)) for name in _STATES[call.stage][1]},
    }
    return {name: value for name, value in row.items() if value is not None}


def streak_from(row: Row) -> Streak:
    values = dict(zip(_STREAK_FIELDS, row, strict=True))
    values.update(lease_set=names_from(values["lease_set"]), costs=json.loads(values["costs"]))
    shares = json.loads(values.pop("shares"))
    return Streak(**values, shares=Shares(*shares[:3]))


def streak_row(streak: Streak) -> dict[str, object]:
    row = {name: column_value(getattr(streak, name)) for name in _STREAK_FIELDS[1:]}
    return {"task_name": streak.task, **row, "shares": json.dumps(astuple(streak.shares))}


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
