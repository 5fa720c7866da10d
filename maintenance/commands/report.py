import csv
import json
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from django.core.management.base import CommandError

from maintenance import times
from maintenance.conf import config
from maintenance.status.report import (
    ActionRecord,
    JobFigures,
    LeaseFigures,
    Report,
    TaskFigures,
    compile_report,
)
from maintenance.wording import duration, printable

from .base import Subcommand, readable_status

_SECTIONS = {
    "tasks": TaskFigures._fields,
    "jobs": JobFigures._fields,
    "leases": LeaseFigures._fields,
    "actions": ActionRecord._fields,
}
_MOST_ROWS = 100
_FORMULA_START = re.compile(r'(^|;)(?=[ "]*[=+\-@])')
_TASK_COLUMNS = (
    "TASK", "STREAKS", "OPEN", "MEDIAN", "P95", "WORST", "MAX WAIT", "OVER", "LONGEST GAP", "RUNS",
    "FAILURES", "TICKS REPLACED", "DROPPED", "TOP BLOCKERS",
)  # fmt: skip


class ShowReport(Subcommand):
    """Report on waits, failures, lease use and operators' actions over a range of time.

    Streaks that are still open, or that cross an edge of the range, count in full. JSON and CSV
    give durations in seconds and times in UTC.

    examples:
      maintenance report --since 7d
      maintenance report --since 2030-01-01 --until 2030-02-01 --format csv --section tasks
    """

    name = "report"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--since",
            type=times.date_or_age,
            default="7d",
            metavar="WHEN",
            help="an age like 24h, or a date, in TIME_ZONE unless it has an offset (default: 7d)",
        )
        parser.add_argument(
            "--until", type=times.date_or_age, metavar="WHEN", help="likewise (default: now)"
        )
        parser.add_argument("--format", choices=["table", "json", "csv"], default="table")
        parser.add_argument("--section", choices=list(_SECTIONS), help="only this part")

    def handle(self, options: Namespace) -> None:
        status = readable_status()
        now = status.now or 0
        since = options.since.at(now)
        until = min(options.until.at(now), now) if options.until else now
        if since >= until:
            raise CommandError(
                "The range is empty: --since must be before --until, and before now."
            )
        if now - since > (kept := config().keep_history):
            self.remark(
                f"History is kept for {duration(kept)}, so the start of the range is missing."
            )
        report = compile_report(status, since, until)
        sections = [options.section] if options.section else list(_SECTIONS)
        if options.format == "table":
            self._tables(report, sections)
            return
        data = report.as_json()
        if options.format == "csv":
            self._csv(data, sections)
        else:
            wanted = {key: data[key] for key in ("since", "until", *sections)}
            self.command.stdout.write(json.dumps(wanted, indent=2))

    def _tables(self, report: Report, sections: list[str]) -> None:
        self.say(f"From {times.local(report.since)} to {times.local(report.until)}")
        tables: dict[str, tuple[Sequence[str], Iterable[Sequence[object]], int | None]] = {
            "tasks": (_TASK_COLUMNS, map(_task_row, report.tasks), None),
            "jobs": (
                ("TASK", "JOB", "FAILURES", "LAST FAILURE"),
                ((*row[:3], times.local(row.last_failure_at)) for row in report.jobs),
                _MOST_ROWS,
            ),
            "leases": (
                ("LEASE", "SLOTS", "HOLDS", "HELD FOR", "UTILISATION"),
                map(_lease_row, report.leases),
                _MOST_ROWS,
            ),
            "actions": (
                ("WHEN", "WHO", "ACTION", "OF", "DETAIL", "REASON"),
                map(_action_row, report.actions),
                None,
            ),
        }
        for section in sections:
            self.say("")
            if getattr(report, section):
                self.table(*tables[section])
            else:
                self.say(f"No {'failures' if section == 'jobs' else section} in this range.")

    def _csv(self, data: dict[str, Any], sections: list[str]) -> None:
        """Write all sections as one table, in which `section` says which columns a row fills."""
        columns = dict.fromkeys(name for section in sections for name in _SECTIONS[section])
        writer = csv.DictWriter(self.command.stdout, ["section", *columns], lineterminator="\n")
        writer.writeheader()
        for section in sections:
            for row in data[section]:
                writer.writerow({"section": section, **{k: _cell(v) for k, v in row.items()}})


def _task_row(row: TaskFigures) -> tuple[object, ...]:
    waits = (row.median_wait, row.p95_wait, row.worst_wait, row.max_wait)
    return (
        row.task,
        row.streaks,
        "yes" if row.open_streak else None,
        *(None if wait is None else duration(wait) for wait in waits),
        row.over_max_wait,
        None if row.longest_gap is None else duration(row.longest_gap),
        row.runs,
        row.failures,
        row.ticks_replaced,
        row.ticks_dropped,
        "; ".join(f"{name}, {duration(cost)}" for name, cost in row.top_blockers.items()),
    )


def _lease_row(row: LeaseFigures) -> tuple[object, ...]:
    return row.lease, row.slots, row.holds, duration(row.held_for), f"{row.utilisation:.1%}"


def _action_row(row: ActionRecord) -> tuple[object, ...]:
    target = f"{row.scope} {row.name}".strip()
    return times.local(row.at), row.actor, row.action, target, row.detail, row.reason


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = "; ".join(f"{name}, {seconds}" for name, seconds in value.items())
    if not isinstance(value, str):
        return value
    # A spreadsheet would evaluate text that starts like a formula. So would one that splits cells
    # at semicolons, as is the default in much of Europe, if the formula followed one.
    return _FORMULA_START.sub(r"\1'", printable(value))
