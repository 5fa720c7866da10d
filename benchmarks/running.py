"""Runs the chosen parts, and keeps their raw figures."""

import json
import signal
import time
from datetime import UTC, datetime
from importlib import import_module

from benchmarks import machine
from benchmarks.environment import REPOSITORY

RESULTS = REPOSITORY / "var" / "benchmarks"


def run(options):
    # Workers and throw-away databases are removed on the way out of an interrupt.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in options.parts:
        part = import_module(f"benchmarks.{name}")
        result = _last_saved(name) if options.saved else _measure(name, part, options)
        report = part.report(result["figures"])
        print(f"## {name.capitalize()}", report, _footnote(result), "", sep="\n\n", flush=True)
    if options.chart:
        from benchmarks.chart import draw

        draw(options.chart, *(_last_saved(name)["figures"] for name in ("incident", "throughput")))


def _measure(name, part, options):
    started, clock = datetime.now(UTC), time.monotonic()
    result = {
        "date": f"{started:%Y-%m-%d}",
        "quick": options.quick,
        "machine": machine.describe(),
        "figures": part.measure(options),
        "seconds": time.monotonic() - clock,
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}-{started:%Y%m%dT%H%M%S}.json").write_text(json.dumps(result, indent=1))
    return result


def _last_saved(name):
    if not (saved := sorted(RESULTS.glob(f"{name}-*.json"))):
        raise SystemExit(f"There are no saved figures of {name}. Run that part first.")
    return json.loads(saved[-1].read_text())


def _footnote(result):
    warning = "A quick run: do not quote it. " if result["quick"] else ""
    versions = ", ".join(f"{name} {value}" for name, value in result["machine"]["versions"].items())
    return (
        f"{warning}Measured on {result['date']} in {result['seconds']:.0f} s, on "
        f"{result['machine']['hardware']}, with {versions}."
    )
