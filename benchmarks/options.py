"""The command line."""

import argparse
from pathlib import Path

PARTS = ("throughput", "incident", "growth", "fairness", "forecast", "surfaces")
DATABASES = ("sqlite", "postgresql", "mariadb")


def parse(arguments):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Prints Markdown, and saves the raw figures in var/benchmarks/.",
        epilog="DATABASE_URL names PostgreSQL, CELERY_BROKER_URL Redis and MARIADB_URL MariaDB. "
        "Each defaults to its standard port on this machine.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"{', '.join(PARTS)}; all by default")
    add("--quick", action="store_true", help="a small run that only shows that everything works")
    add("--rounds", type=_positive, help="how often to repeat each measurement")
    add("--only", type=_names, metavar="A,B", help="just these contenders, experiments or sizes")
    add("--tasks", type=_positive, help="throughput: tasks per round")
    add("--large", action="store_true", help="fairness: 10,000 tenants and jobs, and 200,000 calls")
    add(
        "--against",
        type=_checkout,
        metavar="PATH",
        help="throughput, and growth's decisions: another checkout of this library to compare with",
    )
    add("--at-once", type=_positive, default=5, help="incident: contenders replayed side by side")
    add("--databases", type=_names, default=DATABASES, metavar="A,B", help="surfaces: just these")
    add("--saved", action="store_true", help="report the last saved figures and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="draw the last incident and throughput figures")
    options = parser.parse_args(arguments)
    options.parts = picked(PARTS, options.parts)
    options.databases = picked(DATABASES, options.databases)
    if options.only and len(options.parts) > 1:
        parser.error("--only needs exactly one part.")
    return options


def picked(known, wanted):
    """Return the `known` names that are `wanted`, or all of them if none is."""
    if unknown := set(wanted or ()) - set(known):
        raise SystemExit(f"Unknown: {', '.join(sorted(unknown))}. Use: {', '.join(known)}.")
    return [name for name in known if not wanted or name in wanted]


def _names(text):
    return text.split(",")


def _checkout(text):
    if not Path(text, "maintenance", "__init__.py").is_file():
        raise argparse.ArgumentTypeError("must be a folder with the package `maintenance` in it")
    return Path(text).resolve()


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
