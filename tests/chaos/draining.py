"""Once the faults have stopped, everything has to finish with no help from an operator."""

import time

from tests.chaos import schedules, workload
from tests.chaos.workload import Order

#: Longer than the longest gap between two wakes of a call that a run of faults can build up.
PATIENCE = 120
_REDELIVERY_SECONDS = 5


def drain(cluster, calls):
    """Return a description of each thing that is left over."""
    if left := _wait_for_ticks(cluster):
        return left
    cluster.stop_beat()
    if left := _settle(cluster):
        return left
    # A streak rightly outlasts a run that failed or was lost. One success of each has to end it.
    for task in (*workload.TICKS, *workload.shares_for(calls), "drill"):
        cluster.send(Order(f"last-{task}", task, {"repaired": True} if task == "broken" else {}))
    return _settle(cluster) or [f"the streak of {task}" for task in cluster.site.streaks()]


def _wait_for_ticks(cluster):
    """However it was edited, each schedule is watched, gets a tick through, and owes no other."""
    cluster.site.call(schedules.enable_all)
    calmed, tasks = time.time(), ", ".join(["%s"] * len(workload.TICKS))
    deadline = time.monotonic() + PATIENCE
    while behind := cluster.query(
        f"SELECT p.name FROM django_celery_beat_periodictask p WHERE p.task IN ({tasks})"
        " AND NOT EXISTS (SELECT 1 FROM maintenance_schedulestate s WHERE s.row_id = p.id"
        "  AND s.name = p.name AND s.off_at IS NULL AND s.due_by IS NULL AND s.arrived_at > %s)",
        [*workload.TICKS, calmed],
    ):
        if time.monotonic() > deadline:
            return [f"the schedule {name}" for (name,) in behind]
        cluster.supervise()
        time.sleep(0.1)
    return []


def _settle(cluster):
    """Wait for three looks in a row to find nothing: a call may be between two places."""
    empty_looks, least, progress_at, redelivered_at = 0, float("inf"), time.monotonic(), 0
    while empty_looks < 3:
        cluster.supervise()
        left = {what: count for what, count in _leftovers(cluster).items() if count}
        empty_looks = 0 if left else empty_looks + 1
        now = time.monotonic()
        if sum(left.values()) < least:
            least, progress_at = sum(left.values()), now
        if left and now - progress_at > PATIENCE:
            return [f"{count} {what}" for what, count in left.items()]
        # Stands in for the hour that Redis takes to give up on a dead worker's messages.
        if now - redelivered_at > _REDELIVERY_SECONDS:
            redelivered_at = now
            cluster.broker.redeliver(cluster.site)
        time.sleep(0.3)
    return []


def _leftovers(cluster):
    # Two kinds of row stay for a day: an expired hold that nobody needs, and a revoked call.
    [(waiting, running, messages)] = cluster.query(
        "SELECT count(CASE WHEN stage NOT IN ('running', 'dropped') THEN 1 END),"
        " count(CASE WHEN stage = 'running' AND held_until > %s THEN 1 END),"
        " (SELECT count(*) FROM maintenance_message WHERE call_id NOT IN"
        "  (SELECT id FROM maintenance_call WHERE stage = 'running'))"
        " FROM maintenance_call",
        [time.time()],
    )
    return {
        "waiting calls": waiting,
        "holds": running,
        "parked messages": messages,
        "queued messages": cluster.broker.queued(cluster.site),
        "unacknowledged messages": cluster.broker.unacknowledged(cluster.site),
    }
