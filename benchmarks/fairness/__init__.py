"""Are leases shared fairly between tenants, and kept busy at any scale? On PostgreSQL."""

import time

from benchmarks.fairness import crowds, hand_overs, neighbours, scale, sharing, tenants
from benchmarks.fairness.systems import SYSTEMS
from benchmarks.figures import interleaved, progress, spread, table
from benchmarks.options import picked

#: Each returns figures by their title and unit. These take the system to measure.
COMPARED = {"tenants": tenants.newcomers, "long-calls": tenants.long_calls}
COMPARED |= {"shares": tenants.shares, "drain": tenants.drain}
OURS_ALONE = {
    "backlog": hand_overs.behind_a_backlog,
    "rate-limit": hand_overs.beside_a_rate_limit,
    "resume": scale.resume,
    "fan-out": scale.fan_out,
    "neighbours": neighbours.beside_contention,
    "decisions": crowds.decisions,
    "rate": sharing.rate,
    "shared": sharing.beside_shared_holders,
    "free": neighbours.free_leases,
}


def measure(options):
    rows = {}
    for name in picked(COMPARED | OURS_ALONE, options.only):
        started = time.monotonic()
        for system in interleaved(
            [*SYSTEMS] if name in COMPARED else ["ours"], options.rounds or 1
        ):
            if name in COMPARED:
                figures = COMPARED[name](SYSTEMS[system], options)
            else:
                figures = OURS_ALONE[name](options)
            for (title, unit), value in figures.items():
                row = rows.setdefault(title, {"unit": unit, "rounds": {}})
                row["rounds"].setdefault(system, []).append(value)
                progress(f"{title}, {system}: {value:.3f}{unit}")
        progress(f"{name} took {time.monotonic() - started:.0f} s")
    return rows


def report(figures):
    rows = [(title, *(_cell(row, system) for system in SYSTEMS)) for title, row in figures.items()]
    headers = ["Work", *(system.label for system in SYSTEMS.values())]
    return f"Median and range of the rounds.\n\n{table(headers, rows)}"


def _cell(row, system):
    if not (values := row["rounds"].get(system)):
        return ""
    return spread(values, row["unit"], 0 if min(values) >= 100 else 3 if max(values) < 1 else 2)
