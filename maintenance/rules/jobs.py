"""Jobs: the unit that succeeds, fails and is late. One task name may do many."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from .digests import digest
from .limits import storable

#: Other headers are never shown: like arguments, they may be secret.
_TENANT_HEADER = re.compile(
    r"(x-|_)?(tenant|schema|org|organi[sz]ation|customer|account|site|workspace)"
    r"([-_](id|name|slug|schema))?",
    re.IGNORECASE,
)
SHORT_ID_LENGTH = 8


class JobKind(StrEnum):
    LEASES = "leases"  # every call with one lease set that belongs to no other job
    SCHEDULED = "scheduled"  # the calls with one schedule's arguments and headers
    KEYED = "keyed"  # the calls with one value of the task's `key`
    FORMAT_1 = "format-1"  # recorded by release 0.1, for any call with one lease set


class Job(NamedTuple):
    id: str
    kind: str
    name: str = ""  # what operators know it by, if not by its leases


def of_leases(task: str, lease_set: tuple[str, ...]) -> Job:
    return Job(digest(task, *lease_set), JobKind.LEASES)


def shown_name(job: Job, lease_set: tuple[str, ...], usual_leases: tuple[str, ...]) -> str:
    """What operators know it by. Empty if the task's name says it all."""
    if job.kind == JobKind.SCHEDULED:
        return job.name or job.id[:SHORT_ID_LENGTH]
    return job.name or ("" if lease_set == usual_leases else ", ".join(lease_set))


def keyed(task: str, key: str) -> Job:
    return Job(digest(task, [key]), JobKind.KEYED, key)


def scheduled(task: str, arguments: str, headers: Mapping[str, Any], schedule: str = "") -> Job:
    """`arguments` and `headers` are as `twins` gives them, without the headers that mark a tick."""
    values = sorted((name, repr(value)) for name, value in headers.items())
    tenant = [f"{k}={v}" for k, v in sorted(headers.items()) if _TENANT_HEADER.fullmatch(k)]
    name = storable(", ".join(filter(None, [schedule, *tenant])))
    return Job(digest(task, arguments, values), JobKind.SCHEDULED, name)
