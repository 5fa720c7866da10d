from maintenance.rules import jobs
from maintenance.rules.calls import Call, Kind, Origin
from maintenance.rules.options import Options
from maintenance.rules.stages import Running


def running(task, leases, started_at, held_until, *, host="", task_id="", **hold):
    state = Running(1, host, 0, "", started_at, held_until, **hold)
    job = jobs.of_leases(task, leases)
    return Call(
        "a:0", task, Kind.CALL, Options(), leases, "", job, origin=Origin(task_id), state=state
    )
