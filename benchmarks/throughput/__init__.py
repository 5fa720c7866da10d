"""Empty tasks on free locks, through one prefork worker: what does the guard itself cost?"""

from dataclasses import replace

from benchmarks import drains, guards, history
from benchmarks.backlog import prefill
from benchmarks.contenders import OTHER_CHECKOUT, OUR_APPS, OURS, PGLOCK_APPS, Contender
from benchmarks.figures import caption, column, interleaved, progress, ratios, spread, table
from benchmarks.options import picked
from benchmarks.sites import POOL_SIZE, require, start_worker, wait_for_entries

_REUSE = {"CELERY_DB_REUSE_MAX": 1000}
_WATCH = {"MAINTENANCE": {"WATCH": True}}
_SCHEDULED = {"CELERY_BEAT_SCHEDULE": {"daily": {"task": "empty", "schedule": 86400}}}
CONTENDERS = {
    "ours": Contender(OURS, guards.lease, OUR_APPS),
    "pglock": Contender("django-pglock", guards.advisory_lock, PGLOCK_APPS),
    "ours-reuse": Contender(f"{OURS}, connections reused", guards.lease, OUR_APPS, _REUSE),
    "pglock-reuse": Contender(
        "django-pglock, connections reused", guards.advisory_lock, PGLOCK_APPS, _REUSE
    ),
    "once": Contender("celery-once, on Redis", guards.once_per_call),
    "unguarded": Contender("No lock, app not installed", guards.unguarded),
    "unguarded-app": Contender("No lock, app installed", guards.unguarded, OUR_APPS),
    "watched": Contender("No lock, watched", guards.unguarded, OUR_APPS, _WATCH | _SCHEDULED),
    "unscheduled": Contender("No lock, WATCH on, no schedule", guards.unguarded, OUR_APPS, _WATCH),
}
LABELS = {name: each.label for name, each in CONTENDERS.items()} | {"other": OTHER_CHECKOUT}
COMPARISONS = (
    ("ours", "other"),
    ("ours", "pglock"),
    ("ours-reuse", "pglock-reuse"),
    ("ours", "once"),
    ("unguarded-app", "unguarded"),
    ("watched", "unguarded-app"),
    ("unscheduled", "unguarded-app"),
)
#: Run first and not timed: the pool's processes connect and import on their first tasks.
WARM_UP = 200


def measure(options):
    contenders = {name: CONTENDERS[name] for name in picked(CONTENDERS, options.only)}
    if options.against:
        contenders["other"] = replace(CONTENDERS["ours"], checkout=options.against)
    names = list(contenders)
    count = options.tasks or (200 if options.quick else 2500)
    rounds = {name: [] for name in names}
    for name in interleaved(names, options.rounds or (1 if options.quick else 5)):
        rounds[name].append(figures := drain(contenders[name], count))
        progress(f"{name}: {figures['per_second']:.0f} tasks/s")
    return {"tasks": count, "rounds": rounds}


def drain(contender, count):
    total = WARM_UP + count
    with contender.site("benchmarks.throughput.tasks") as site:
        if contender is CONTENDERS["watched"]:
            site.manage("maintenance", "sweep")  # puts its schedule on record before the first call
        prefill(site, "empty", range(total))
        worker = start_worker(site)
        wait_for_entries(site, total)
        if contender.guard is guards.lease or contender is CONTENDERS["watched"]:
            site.wait_until(lambda: not site.call(history.counts)["calls"], "the last release")
            recorded = site.call(history.counts)
            require(recorded["successes"] == total, f"Runs are missing from history: {recorded}")
            require(not recorded["streaks"], "A call was deferred.")
        require("Traceback" not in worker.log, worker.describe())
        timed = drains.runs_of(site, total)[WARM_UP - 1 :]
    return {"per_second": drains.per_second(timed), "cpu": drains.cpu_per_run(timed)}


def report(figures):
    rounds = figures["rounds"]
    rates = {name: column(own, "per_second") for name, own in rounds.items()}
    speeds = [
        (LABELS[name], spread(rates[name]), spread(column(own, "cpu", 1000), " ms", 2))
        for name, own in rounds.items()
    ]
    compared = [
        (LABELS[a], LABELS[b], spread(ratios(rates[a], rates[b]), "x", 2))
        for a, b in COMPARISONS
        if a in rates and b in rates
    ]
    load = f"{figures['tasks']:,} empty tasks through one prefork worker of {POOL_SIZE}."
    parts = [
        f"{load} {caption(next(iter(rates.values())))}",
        table(["", "Tasks a second", "Pool CPU per task"], speeds),
    ]
    if compared:
        parts.append(table(["", "Against", "Speed"], compared))
    return "\n\n".join(parts)
