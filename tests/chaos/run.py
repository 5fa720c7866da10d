"""One chaos run, from starting its servers to the checker's verdict."""

import json
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.chaos import drills, storm, workload
from tests.chaos.checks import Verdict, check
from tests.chaos.cluster import Cluster
from tests.chaos.draining import drain
from tests.chaos.evidence import Evidence, gather


@dataclass(kw_only=True)
class Outcome:
    evidence: Evidence
    verdict: Verdict
    faults: Counter
    child_recoveries: list[float]
    worker_recoveries: list[float]
    storm_seconds: float
    drain_seconds: float


def run(*, seed, calls, faults, workers=3, kills=0, keep=None, progress=lambda *_: None, **setup):
    """`kills` is how often each recovery time is measured. A failure's evidence goes to `keep`."""
    with Cluster(workers, **setup) as cluster:
        child_recoveries = [drills.after_child_kill(cluster) for _ in range(kills)]
        worker_recoveries = [drills.after_worker_kill(cluster) for _ in range(kills)]
        for task, every in workload.TICKS.items():
            for tenant in workload.SCHEDULED_TENANTS:
                cluster.site.schedule(
                    task, every, name=f"{task} {tenant}", kwargs={"tenant": tenant}
                )
        cluster.site.wait_for_event("start", task="backup")

        began = time.monotonic()
        injected = storm.blow(cluster, seed, calls, faults, progress)
        calmed = time.monotonic()
        leftovers = drain(cluster, calls)
        drained = time.monotonic()

        gathered = gather(cluster)
        evidence = Evidence(gathered)
        verdict = check(evidence)
        for leftover in leftovers:
            verdict.violation("drained", leftover)
        if verdict.violations and keep:
            _keep(cluster, gathered, Path(keep))
    return Outcome(
        evidence=evidence,
        verdict=verdict,
        faults=Counter(injected),
        child_recoveries=child_recoveries,
        worker_recoveries=worker_recoveries,
        storm_seconds=calmed - began,
        drain_seconds=drained - calmed,
    )


def _keep(cluster, gathered, directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "evidence.json").write_text(json.dumps(gathered))
    for process in cluster.site.processes:
        shutil.copy(process.log_path, directory)
