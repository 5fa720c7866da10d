"""How soon the next holder starts after a kill, measured while nothing else is going wrong."""

import time
import uuid

import psutil

from tests.chaos.workload import Order


def after_child_kill(cluster):
    def kill(holder):
        cluster.site.witness.record("killed", victim=holder["pid"])
        psutil.Process(holder["pid"]).kill()

    return _recovery_seconds(cluster, kill)


def after_worker_kill(cluster):
    def kill(holder):
        next(w for w in cluster.workers if w.process.name == holder["worker"]).replace()

    seconds = _recovery_seconds(cluster, kill)
    cluster.wait_for_workers()
    return seconds


def _recovery_seconds(cluster, kill):
    site = cluster.site
    holding = Order(f"holder-{uuid.uuid4()}", "drill", {"gate": "never opened"})
    waiting = Order(f"waiter-{uuid.uuid4()}", "drill", {})
    cluster.send(holding)
    holder = site.wait_for_event("start", id=holding.id)
    cluster.send(waiting)
    site.wait_for_event("left", id=waiting.id)
    killed_at = time.time()
    kill(holder)
    started_at = site.wait_for_event("start", id=waiting.id)["at"]
    site.wait_for_event("left", id=waiting.id, state="SUCCESS")
    return started_at - killed_at
