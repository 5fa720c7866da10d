from maintenance.rules.calls import Call, Kind, Origin
from maintenance.rules.options import Options
from maintenance.rules.stages import Running


def running(task, leases, started_at, held_until, *, host="", task_id="", **hold):
    state = Running(1, host, 0, "", started_at, held_until, **hold)
    return Call("a:0", task, Kind.CALL, Options(), leases, "", Origin(task_id), state=state)
