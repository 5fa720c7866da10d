"""How long the commands, the admin and the metrics take, on each database, small and large."""

from contextlib import ExitStack
from functools import partial

from django.db import connection

from benchmarks.figures import caption, column, interleaved, progress, spread, table
from benchmarks.options import picked
from benchmarks.sites import new_site
from benchmarks.surfaces.catalogue import SURFACES, time_surface
from benchmarks.surfaces.population import JOBS_PER_TASK, populate
from benchmarks.surfaces.whole_process import COMMANDS, time_command
from tests.settings import INSTALLED_APPS

#: Tasks and runs.
_SIZES = {"small": (10, 1000), "large": (1000, 1_000_000)}
_QUICK_SIZES = {**_SIZES, "large": (100, 20_000)}


def measure(options):
    known = _QUICK_SIZES if options.quick else _SIZES
    sizes = {size: known[size] for size in picked(known, options.only)}
    rounds = options.rounds or (1 if options.quick else 3)
    databases = {name: _measure_database(name, sizes, rounds) for name in options.databases}
    return {"sizes": sizes, "databases": databases}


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


def _site(database, tasks):
    return new_site(
        "benchmarks.surfaces.tasks",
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
    return "\n\n".join(parts)


def _rows(surfaces, also, scale=1, unit=""):
    return [
        (
            name,
            *(spread(column(rounds, "seconds", 1000), " ms") for rounds in by_size.values()),
            " and ".join(spread(column(rounds, also, scale), unit) for rounds in by_size.values()),
        )
        for name, by_size in surfaces.items()
    ]
