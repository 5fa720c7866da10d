"""The incident, replayed with real beat: does a short, rare job ever get the shared lock?"""

from benchmarks import guards
from benchmarks.contenders import OUR_APPS, OURS, PGLOCK_APPS, Contender
from benchmarks.figures import caption, column, interleaved, progress, ratios, spread, table
from benchmarks.incident.replay import replay
from benchmarks.options import picked

_URGENT = {"backup": {"max_wait": 600}}
_SLICED = {name: {"time_slice": 0.1} for name in ("sync", "summary")}
CONTENDERS = {
    "skip": Contender("Skip if held (cache.add)", guards.skip_if_held),
    "once": Contender("celery-once, shared key", guards.once_per_lock),
    "retry": Contender("Retry until free", guards.retry_until_free),
    "pglock": Contender("django-pglock, blocking", guards.advisory_lock, PGLOCK_APPS),
    "once-pglock": Contender(
        "celery-once per task + django-pglock", guards.once_and_advisory_lock, PGLOCK_APPS
    ),
    "procrastinate": Contender("Procrastinate, 50 ms polling", guards.procrastinate_job),
    "procrastinate-priority": Contender(
        "Procrastinate, backup has priority",
        guards.procrastinate_job,
        options={"backup": {"priority": 1}},
    ),
    "ours-plain": Contender(f"{OURS}, no options", guards.lease, OUR_APPS),
    "ours": Contender(f"{OURS}, backup has max_wait", guards.lease, OUR_APPS, options=_URGENT),
    "ours-checkpoints": Contender(
        f"{OURS}, max_wait and checkpoints", guards.lease, OUR_APPS, options=_URGENT | _SLICED
    ),
}
#: The like-for-like row: its jobs, like the peers', cannot step aside.
_BASELINE = "ours"


def measure(options):
    names = picked(CONTENDERS, options.only)
    backups = 2 if options.quick else 15
    order = list(interleaved(names, options.rounds or (1 if options.quick else 3)))
    rounds = {name: [] for name in names}
    at_once = min(options.at_once, len(names))
    for start in range(0, len(order), at_once):
        batch = order[start : start + at_once]
        for name, figures in zip(
            batch, replay([CONTENDERS[name] for name in batch], backups), strict=True
        ):
            rounds[name].append(figures)
            progress(f"{name}: {figures['backups_run']} of {figures['backups_due']} backups")
    return {"backups": backups, "at_once": at_once, "rounds": rounds}


def report(figures):
    rounds = figures["rounds"]
    rows = [
        (
            CONTENDERS[name].label,
            spread(column(own, "backups_run")),
            spread(column(own, "longest_wait"), " s", 2),
            spread(column(own, "blocked", 100), "%", 1),
            spread(column(own, "backlog")),
            spread(column(own, "hand_off", 1000), " ms", 1),
            spread(column(own, "long_jobs_finished")),
        )
        for name, own in rounds.items()
    ]
    headers = [
        "",
        f"Backups run of {figures['backups']}",
        "Backup's longest wait",
        "Worker time spent blocked",
        "Backlog at the end",
        "Median hand-off",
        "Long jobs finished",
    ]
    parts = [
        f"Replays side by side: {figures['at_once']}. {caption(next(iter(rounds.values())))}",
        table(headers, rows),
    ]
    if _BASELINE in rounds and len(rounds) > 1:
        parts += [f'As multiples of "{CONTENDERS[_BASELINE].label}":', _comparison(rounds)]
    return "\n\n".join(parts)


def _comparison(rounds):
    keys = {"longest_wait": "Longest wait", "blocked": "Time blocked", "hand_off": "Hand-off"}
    ours = rounds[_BASELINE]
    rows = [
        (
            CONTENDERS[name].label,
            *(spread(ratios(column(own, key), column(ours, key)), "x", 2) for key in keys),
        )
        for name, own in rounds.items()
        if name != _BASELINE
    ]
    return table(["", *keys.values()], rows)
