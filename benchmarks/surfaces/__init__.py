"""How long the commands, the admin and the metrics take, on each database, small and large."""

from contextlib import ExitStack
from functools import partial

from django.db import connection

from benchmarks.figures import caption, column, interleaved, progress, spread, table
from benchmarks.options import picked
from benchmarks.sites import new_site
from benchmarks.surfaces import forecasts
from benchmarks.surfaces.catalogue import SURFACES, time_surface
from benchmarks.surfaces.population import JOBS_PER_TASK, populate
from benchmarks.surfaces.whole_process import COMMANDS, time_command
from tests.settings import INSTALLED_APPS

#: Tasks and runs.
_SIZES = {"small": (10, 1000), "large": (1000, 1_000_000)}
_QUICK_SIZES = {**_SIZES, "large": (100, 20_000)}


def measure(options):
    known = _QUICK_SIZES if options.quick else _SIZES
    chosen = picked([*known, "forecast"], options.only)
    sizes = {size: known[size] for size in chosen if size in known}
    rounds = options.rounds or (1 if options.quick else 3)
    return {
        "sizes": sizes,
        "databases": {x: _measure_database(x, sizes, rounds) for x in options.databases if sizes},
        "forecasts": {
            x: _measure_forecasts(x, rounds) for x in options.databases if "forecast" in chosen
        },
    }


def _measure_database(database, sizes, rounds):
    with ExitStack() as stack:
        sites = {}
        for size, (tasks, runs) in sizes.items():
            progress(f"{database}: filling the {size} site")
            sites[size] = stack.enter_context(_site(database, tasks))
            populate(sites[size], tasks, runs)
        progress(f"{database}: measuring")
        for site in sites.values():
            for name in SURFACES:
                site.call(time_surface, name)  # imports, templates and caches, as in a live site
        return {
            "server": next(iter(sites.values())).call(server_version),
            "in_process": {
                name: _rounds(sites, rounds, lambda site, name=name: site.call(time_surface, name))
                for name in SURFACES
            },
            "whole_process": {
                name: _rounds(sites, rounds, partial(time_command, name=name)) for name in COMMANDS
            },
        }


def _measure_forecasts(database, rounds):
    found = {}
    for title, variant in forecasts.VARIANTS.items():
        progress(f"{database}: {title}")
        with _site(database, None, "benchmarks.surfaces.forecast_tasks") as site:
            forecasts.populate(site, *variant)
            timed = {
                name: [site.call(time_surface, name) for _ in range(1 + rounds)][1:]
                for name in ("Status function", *forecasts.SURFACES)
            }
            found[title] = {"timed": timed, "whole": site.call(forecasts.leases_played_to_the_end)}
    return found


def _site(database, tasks, module="benchmarks.surfaces.tasks"):
    return new_site(
        module,
        apps=INSTALLED_APPS,
        database=database,
        ALLOWED_HOSTS=["testserver"],
        ROOT_URLCONF="benchmarks.surfaces.urls",
        TASK_COUNT=tasks,
    )


def _rounds(sites, count, take):
    rounds = {size: [] for size in sites}
    for size in interleaved(list(sites), count):
        rounds[size].append(take(sites[size]))
    return rounds


def server_version():
    connection.ensure_connection()
    number = ".".join(map(str, connection.get_database_version()))
    return f"{connection.display_name} {number}"


def report(figures):
    sizes = [
        f"{tasks:,} tasks, {tasks * JOBS_PER_TASK:,} jobs, {runs:,} runs"
        for tasks, runs in figures["sizes"].values()
    ]
    parts = []
    for own in figures["databases"].values():
        any_rounds = next(iter(own["in_process"]["Status function"].values()))
        parts += [
            f"### {own['server']}",
            f"In a running process. {caption(any_rounds)}",
            table(["", *sizes, "Statements"], _rows(own["in_process"], "statements")),
            "As a new process.",
            table(["", *sizes, "Peak memory"], _rows(own["whole_process"], "bytes", 1e-6, " MB")),
        ]
    for database, variants in figures["forecasts"].items():
        parts += [f"### Forecasts on {database}", table(["", *variants], _forecast_rows(variants))]
    return "\n\n".join(parts)


def _forecast_rows(variants):
    timed = [own["timed"] for own in variants.values()]
    return [
        *(
            [x, *(spread(column(own[x], "seconds", 1000), " ms") for own in timed)]
            for x in timed[0]
        ),
        ["Leases played to the end, of 20", *(own["whole"] for own in variants.values())],
    ]


def _rows(surfaces, also, scale=1, unit=""):
    return [
        (
            name,
            *(spread(column(rounds, "seconds", 1000), " ms") for rounds in by_size.values()),
            " and ".join(spread(column(rounds, also, scale), unit) for rounds in by_size.values()),
        )
        for name, by_size in surfaces.items()
    ]
