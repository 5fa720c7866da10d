"""Between the rules' records and their rows."""

import json
from dataclasses import MISSING, fields
from functools import lru_cache
from typing import Any

from maintenance.rules.decision import CALL_FIELDS, values_of
from maintenance.rules.records import Call, JobState, Streak, digest

from .session import Row

CALL_COLUMNS = ", ".join(f"c.{name}" for name in CALL_FIELDS)
_CALL_DEFAULTS = tuple(MISSING if f.name == "stage" else f.default for f in fields(Call))
_STREAK_FIELDS = tuple(field.name for field in fields(Streak))
STREAK_COLUMNS = ", ".join(("task_name", *_STREAK_FIELDS[1:]))
_JOB_STATE_FIELDS = tuple(field.name for field in fields(JobState))
JOB_STATE_COLUMNS = ", ".join(_JOB_STATE_FIELDS)


@lru_cache(maxsize=1024)
def names_from(text: str) -> tuple[str, ...]:
    return tuple(json.loads(text))


def call_from(row: Row) -> Call:
    values = {name: v for name, v in zip(CALL_FIELDS, row, strict=True) if v is not None}
    values["lease_set"] = names_from(values["lease_set"])
    if "outer_leases" in values:
        values["outer_leases"] = names_from(values["outer_leases"])
    return Call(**values)


def call_changes(call: Call, stored: Call | None) -> dict[str, object]:
    """The columns to write. A field at its default is NULL, so most are never sent."""
    before = _CALL_DEFAULTS if stored is None else values_of(stored)
    return {
        name: None if value == default else column_value(value)
        for name, value, old, default in zip(
            CALL_FIELDS, values_of(call), before, _CALL_DEFAULTS, strict=True
        )
        if value != old
    }


def streak_from(row: Row) -> Streak:
    values = dict(zip(_STREAK_FIELDS, row, strict=True))
    values.update(lease_set=names_from(values["lease_set"]), costs=json.loads(values["costs"]))
    return Streak(**values)


def streak_row(streak: Streak) -> dict[str, object]:
    row = {name: column_value(getattr(streak, name)) for name in _STREAK_FIELDS[1:]}
    return {"task_name": streak.task, **row}


def job_state_id(task: str, lease_set: tuple[str, ...]) -> str:
    return digest(task, *lease_set)


def job_state_from(row: Row) -> JobState:
    values = dict(zip(_JOB_STATE_FIELDS, row, strict=True))
    return JobState(**{**values, "lease_set": names_from(values["lease_set"])})


def job_state_row(job_state: JobState) -> dict[str, object]:
    row = {name: column_value(getattr(job_state, name)) for name in _JOB_STATE_FIELDS}
    return {"id": job_state_id(job_state.task, job_state.lease_set), **row}


def column_value(value: Any) -> object:
    if isinstance(value, str):
        return str(value)  # drivers do not agree on how to send a StrEnum
    return json.dumps(value) if isinstance(value, tuple | dict) else value
