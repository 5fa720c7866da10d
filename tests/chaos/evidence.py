"""What the witness saw and what the database recorded, arranged for the checker.

All times are on one clock, because every process of a run is on one machine.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.chaos.workload import WATCHED


class Attempt(NamedTuple):
    """One call: a Celery id and a retry count."""

    id: str
    retries: int


@dataclass(slots=True, eq=False)
class Visit:
    """One message's stay in a pool process, and the run of the body if there was one."""

    attempt: Attempt
    task: str
    pid: int
    worker: str
    arrived_at: float
    resent: bool
    redelivered: bool
    left_at: float | None = None
    killed_at: float | None = None
    state: str = ""
    bounced: bool = False

    started_at: float | None = None
    ended_at: float | None = None
    how: str = ""
    leases: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    fence: int = 0
    units: list[int] = field(default_factory=list)

    @property
    def over_at(self):
        return self.left_at or self.killed_at or inf

    @property
    def stopped_at(self):
        """When the body was last at work."""
        return self.ended_at or self.over_at


class Hold(NamedTuple):
    """A hold as the database recorded it."""

    attempt: Attempt
    task: str
    fence: int
    pid: int
    started_at: float
    ended_at: float
    result: str


class Parking(NamedTuple):
    attempt: Attempt
    task: str
    stage: str
    at: float


class Streak(NamedTuple):
    task: str
    opened_at: float
    ended_at: float
    how: str
    count: int


def gather(cluster):
    """Everything the checker needs, as plain data that can be saved and checked again."""
    holds = cluster.query(
        "SELECT task_id, call_id, task, fence, pid, started_at, ended_at, result"
        " FROM maintenance_run WHERE is_first UNION ALL"
        " SELECT task_id, id, task, fence, pid, started_at, held_until, 'lost'"
        " FROM maintenance_call WHERE stage = 'running'"
    )
    streaks = cluster.query(
        "SELECT task, opened_at, ended_at, how, count FROM maintenance_paststreak UNION ALL"
        " SELECT task_name, opened_at, 1e300, 'open', count FROM maintenance_deferral"
    )
    parkings = cluster.query("SELECT task_id, call_id, task, stage, at FROM chaos_parked")
    with cluster.redis.client(cluster.redis.results_url) as client:
        keys = list(client.scan_iter("*celery-task-meta-*", count=10_000))
        results = map(json.loads, client.mget(keys) if keys else [])
    return {
        "witness": cluster.site.witness.events(),
        "holds": holds,
        "streaks": streaks,
        "parkings": parkings,
        "results": {meta["task_id"]: (meta["status"], meta["result"]) for meta in results},
    }


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class Evidence:
    def __init__(self, gathered):
        self.events = grouped(gathered["witness"], lambda entry: entry["event"])
        visits = _visits(gathered["witness"])
        self.visits = [visit for visit in visits if visit.task != WATCHED]
        self.watched_visits = [visit for visit in visits if visit.task == WATCHED]
        self.watched_results = [(row[0], row[-1]) for row in gathered["holds"] if row[2] == WATCHED]
        self.runs = sorted((v for v in self.visits if v.started_at), key=lambda v: v.started_at)
        retries = {entry["call_id"]: entry["retries"] for entry in self.events["arrived"]}
        holds = _with_attempts(Hold, (r for r in gathered["holds"] if r[2] != WATCHED), retries)
        self.holds = sorted(holds, key=lambda h: h.started_at)
        notes = _with_attempts(Parking, gathered["parkings"], retries)
        notes = sorted(notes, key=lambda note: note.at)
        self.parkings = [note for note in notes if note.stage != "dropped"]
        self.drops_of = grouped((n for n in notes if n.stage == "dropped"), lambda n: n.attempt)
        self.streaks = sorted(Streak(*row) for row in gathered["streaks"])
        self.flushed = {Attempt(*a) for entry in self.events["flushed"] for a in entry["attempts"]}
        self.results = gathered["results"]
        self.holds_of = grouped(self.holds, lambda hold: hold.attempt)
        self.visits_of = grouped(self.visits, lambda visit: visit.attempt)

    def hold_of(self, run):
        return next((h for h in self.holds_of[run.attempt] if h.fence == run.fence), None)

    def silences(self, pid):
        """The periods in which a fault kept this process from reaching the database."""
        frozen = [entry for entry in self.events["frozen"] if pid in entry["victims"]]
        return [(entry["began"], entry["at"]) for entry in (*frozen, *self.events["outage"])]

    def state(self, task_id):
        """The call's Celery state, and the class of its exception if it has one."""
        state, info = self.results.get(task_id, ("PENDING", None))
        return state, info.get("exc_type", "") if isinstance(info, dict) else ""


def _with_attempts(kind, rows, retries):
    for task_id, call_id, *rest in rows:
        yield kind(Attempt(task_id, retries[call_id]), *rest)


def _visits(entries):
    visits, current, kills = [], {}, defaultdict(list)
    for entry in entries:
        event, at, visit = entry["event"], entry["at"], current.get(entry["pid"])
        if event == "arrived":
            details = (entry[key] for key in ("task", "pid", "worker", "at", "resent"))
            visit = Visit(Attempt(entry["id"], entry["retries"]), *details, entry["redelivered"])
            visits.append(visit)
            current[entry["pid"]] = visit
        elif event == "killed":
            kills[entry.get("worker") or entry["victim"]].append(at)
        elif visit:
            _note(visit, entry)
    for visit in visits:
        if visit.left_at is None:
            visit.killed_at = _time_of_death(visit, kills)
    return visits


def _note(visit, entry):
    match entry["event"]:
        case "start":
            visit.started_at, visit.leases = entry["at"], entry["leases"]
            visit.shared, visit.fence = entry["shared"], entry["fence"]
        case "unit":
            visit.units.append(entry["number"])
        case "end":
            visit.ended_at, visit.how = entry["at"], entry["how"]
        case "bounced":
            visit.bounced = True
        case "left":
            visit.left_at, visit.state = entry["at"], entry["state"]


def _time_of_death(visit, kills):
    # A kill is noted just before it is done. A much earlier one hit another process with this id.
    own = [at for at in kills[visit.pid] if at > visit.arrived_at - 5]
    return min([*own, *kills[visit.worker]], default=None)
