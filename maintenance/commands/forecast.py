import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from maintenance import times
from maintenance.forecast.load import Load, loads
from maintenance.forecast.outlook import JobOutlook, Verdict, outlooks
from maintenance.forecast.reading import COMMAND, read_scenario
from maintenance.forecast.scenario import Scenario, job_label, largest
from maintenance.forecast.simulation import Played, play
from maintenance.values import iso, present
from maintenance.wording import duration

from .base import Subcommand, readable_status

_HOUR, _DAY = 3600, 86400
_MOST_HOURS = 31 * 24
#: Of effort. Every turn is kept, so a month of a schedule that fires each second would take a GB.
_MOST_DAYS = 7
_MOST_ROWS = 100
_MOST_NAMED = 5
_TROUBLE = 2


class ShowForecast(Subcommand):
    """Predict each job's worst wait and each lease's load.

    It plays the queue, the schedules, windows, pauses and recent hold times forward through the
    rules that decide for real. It assumes that workers are free, and cannot foresee calls that no
    schedule sends.

    With --check it exits 2 if a job is expected to starve or a lease is overloaded. It exits 3 if
    the database cannot be read. Needs no broker or worker.
    """

    name = "forecast"
    failure_code = 3

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--hours",
            type=_hours,
            default="24",
            metavar="N",
            help="how far to look: hours, or a duration like 90m or 7d (default: 24)",
        )
        parser.add_argument("--format", choices=["table", "json"], default="table")
        parser.add_argument("--check", action="store_true", help="exit 2 if trouble is expected")

    def handle(self, options: Namespace) -> int:
        status = readable_status()
        if options.check and status.refusal:
            self.fail(status.refusal)
        scenario, omissions = read_scenario(status, options.hours, COMMAND)
        parts = play(
            scenario.parts(), COMMAND.effort * min(max(1, options.hours / _DAY), _MOST_DAYS)
        )
        jobs, leases = outlooks(parts), loads(scenario)
        caveats = _caveats(scenario, parts, omissions)
        if options.format == "json":
            data = _as_json(scenario, parts, jobs, leases, caveats)
            self.command.stdout.write(json.dumps(data, indent=2))
        else:
            self._tables(scenario, jobs, leases, caveats)
        return _TROUBLE if options.check and _troubles(jobs, leases) else 0

    def _tables(
        self, scenario: Scenario, jobs: list[JobOutlook], leases: list[Load], caveats: list[str]
    ) -> None:
        self.say(f"From {times.local(scenario.now)} to {times.local(scenario.end)}", "")
        if jobs:
            columns = ("JOB", "OUTLOOK", "WORST WAIT", "MAX WAIT", "FROM", "HOLDS FOR", "BEHIND")
            self.table(columns, map(_job_row, jobs), _MOST_ROWS)
            self.say("")
        if leases:
            self.table(
                ("LEASE", "OUTLOOK", "SLOTS", "LOAD", "MOSTLY"), map(_lease_row, leases), _MOST_ROWS
            )
            self.say("")
        if new := [job_label(job.call) for job in jobs if job.usual_hold is None]:
            self.say(f"No history, so their holds are left out: {_listed(new)}.")
        self.say(*caveats[:_MOST_NAMED])
        if more := len(caveats[_MOST_NAMED:]):
            self.say(f"... and {more:,} more; --format json has them all.")
        if troubles := _troubles(jobs, leases):
            self.say(*troubles)
        elif caveats or new:
            self.say("No trouble was found, but the forecast is incomplete.")
        elif jobs:
            self.say("No job is expected to starve, and no lease is overloaded.")
        else:
            self.say("No guarded call waits, runs or is due in this time.")


def _hours(text: str) -> float:
    try:
        float(text)
    except ValueError:
        seconds = times.positive_duration(text)
    else:
        seconds = times.positive_duration(text) * _HOUR
    if seconds > _MOST_HOURS * _HOUR:
        raise ArgumentTypeError(f"A forecast looks at most {_MOST_HOURS} hours ahead.")
    return seconds


def _troubles(jobs: list[JobOutlook], leases: list[Load]) -> list[str]:
    found = {
        "Expected to starve": [job_label(j.call) for j in jobs if j.verdict == Verdict.STARVES],
        "Overloaded": [load.lease for load in leases if load.overloaded],
    }
    return [f"{what}: {_listed(names)}." for what, names in found.items() if names]


def _caveats(scenario: Scenario, parts: list[Played], omissions: list[str]) -> list[str]:
    found = [f"Left out: {cause}." for cause in omissions]
    for part in sorted(parts, key=lambda part: part.until):
        leases = _listed(part.scenario.leases()) if not part.is_sure else ""
        if part.until < scenario.end:
            got = duration(part.until - scenario.now)
            found.append(f"Too busy to play to the end: {leases} only for the first {got}.")
        if part.doubt and part.doubt.cause not in omissions:
            since = times.local(part.doubt.since)
            found.append(f"From {since}, waits for {leases} may be longer: {part.doubt.cause}.")
    played = {"", *scenario.leases()} if parts else set()
    unplayed = {doubt.cause for lease, doubt in scenario.doubts.items() if lease not in played}
    return found + [f"Something may be missing: {x}." for x in sorted(unplayed - {*omissions})]


def _listed(names: list[str]) -> str:
    more = len(names[_MOST_NAMED:])
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more else "")


def _job_row(job: JobOutlook) -> tuple[object, ...]:
    wait = f"{'at least ' * job.at_least}{duration(job.worst_wait)}"
    return (
        job_label(job.call),
        job.verdict,
        wait if job.worst_wait or not job.at_least else None,
        duration(job.call.options.max_wait),
        job.waits_from and times.local(job.waits_from),
        None if job.usual_hold is None else duration(job.usual_hold),
        "; ".join(f"{name}, {duration(cost)}" for name, cost in job.blame.items()),
    )


def _lease_row(load: Load) -> tuple[object, ...]:
    mostly = "; ".join(f"{name}, {share:.1%}" for name, share in largest(load.shares).items())
    total = f"{'at least ' * (not load.is_sure)}{load.total:.1%}{' of its rate' * load.of_rate}"
    return load.lease, load.verdict, load.slots, total, mostly


def _as_json(
    scenario: Scenario,
    parts: list[Played],
    jobs: list[JobOutlook],
    leases: list[Load],
    caveats: list[str],
) -> dict[str, Any]:
    furthest_first = sorted(parts, key=lambda part: -part.until)
    until = {lease: part.until for part in furthest_first for lease in part.scenario.leases()}
    return {
        "now": iso(scenario.now),
        "until": iso(scenario.end),
        "complete": not caveats and all(job.usual_hold is not None for job in jobs),
        "caveats": caveats,
        "jobs": [
            present(
                task=job.call.task,
                job=job.call.job.name,
                job_id=job.call.job.id,
                leases=list(job.call.leases),
                outlook=str(job.verdict),
                worst_wait=round(job.worst_wait, 3),
                at_least=job.at_least or None,
                max_wait=job.call.options.max_wait,
                waits_from=iso(job.waits_from),
                usual_hold=job.usual_hold and round(job.usual_hold, 3),
                blame={name: round(cost, 3) for name, cost in job.blame.items()} or None,
            )
            for job in jobs
        ],
        "leases": [
            present(
                lease=load.lease,
                outlook=load.verdict,
                slots=load.slots,
                load=round(load.total, 4),
                of_rate=load.of_rate or None,
                at_least=not load.is_sure or None,
                blame={name: round(share, 4) for name, share in largest(load.shares).items()}
                or None,
                played_until=iso(until.get(load.lease)),
            )
            for load in leases
        ],
    }
