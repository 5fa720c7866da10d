"""Does anything get slower as queues, history, names and workers grow? On PostgreSQL."""

from benchmarks.figures import progress
from benchmarks.growth import decisions, draining, names, sweepers
from benchmarks.options import picked

EXPERIMENTS = {
    "decisions": ("Decisions with a long queue and history", decisions),
    "draining": ("Draining parked calls", draining),
    "names": ("Lease names used once", names),
    "sweepers": ("Idle sweepers", sweepers),
}


def measure(options):
    figures = {}
    for name in picked(EXPERIMENTS, options.only):
        progress(f"{name} ...")
        figures[name] = EXPERIMENTS[name][1].measure(options)
    return figures


def report(figures):
    return "\n\n".join(
        f"### {title}\n\n{experiment.report(figures[name])}"
        for name, (title, experiment) in EXPERIMENTS.items()
        if name in figures
    )
