"""Tasks and handlers that tell the witness what Celery shows them. Only a site imports this."""

from celery import current_app, shared_task, signals
from celery.exceptions import Reject

from maintenance import Defer, LeasedTask, current_hold
from tests.harness.inside import gate_is_open, record, site_directory, wait_for_gate

if current_app.conf.security_key:
    current_app.setup_security()

#: As in a multi-tenant project: set for each task that runs, and stamped on each message sent.
context = {"tenant": None}
#: A replaced task ends as IGNORED, like a deferral.
replaced = {}


class Traced(LeasedTask):
    def _around_tracer(self, tracer, call_id, *call):
        try:
            return super()._around_tracer(tracer, call_id, *call)
        finally:
            record("traced", id=call_id)  # Celery's signals are silent about a spare wake.


def guarded(**options):
    def register(function):
        given = {"name": function.__name__, "lease": "heavy", "bind": True, **options}
        return shared_task(base=Traced, **given)(function)

    return register


def shown(value):
    if isinstance(value, dict):
        return {str(key): shown(item) for key, item in value.items()}
    return [*map(shown, value)] if type(value) is list else repr(value)


def observe(signal, call_id, kwargs, **seen):
    labels = {"case": kwargs.get("case"), "step": kwargs.get("step", 0)}
    record(signal, id=call_id, **labels, seen=shown(seen))


def public(request):
    return {name: value for name, value in vars(request).items() if not name.startswith("_")}


@signals.before_task_publish.connect
def stamp_tenant(headers, **_):
    headers["tenant"] = context["tenant"]


@signals.before_task_publish.connect
@signals.after_task_publish.connect
def published(signal, body, headers, exchange, routing_key, **_):
    fields, kwargs = (body, body["kwargs"]) if isinstance(body, dict) else (headers, body[1])
    observe(
        signal.name, fields["id"], kwargs, body=body, headers=headers, route=[exchange, routing_key]
    )


@signals.task_prerun.connect
def entered(task, task_id, kwargs, **_):
    context["tenant"] = task.request.get("tenant")
    observe("task_prerun", task_id, kwargs, request=public(task.request))


@signals.task_postrun.connect
def left(task_id, kwargs, state, retval, **_):
    if state == "IGNORED" and not replaced.pop(task_id, False):
        record("ignored", id=task_id, case=kwargs.get("case"))
    else:
        observe("task_postrun", task_id, kwargs, state=state, retval=retval)


@signals.task_success.connect
@signals.task_failure.connect
@signals.task_retry.connect
def ended(signal, sender, **_):
    observe(signal.name, sender.request.id, sender.request.kwargs or {})


@signals.task_revoked.connect
def revoked(sender, request, expired, terminated, **_):
    how = {"expired": expired, "terminated": terminated, "tenant": request.get("tenant")}
    record("task_revoked", id=request.id, task=sender.name, args=request.args, **how)


def echo(self, *args, then=None, **kwargs):
    observe("body", self.request.id, kwargs, args=args, request=public(self.request), **context)
    if then == "fail":
        raise KeyError("as asked")
    if then == "retry" and not self.request.retries:
        raise self.retry(countdown=0)
    if then == "replace":
        replaced[self.request.id] = True
        return self.replace(bystander.s(case=kwargs["case"], step=9))
    return len(args)


shared_task(name="VARIANT_A", bind=True)(echo)
guarded(name="VARIANT_B")(echo)


@shared_task(name="bystander", bind=True)
def bystander(self, *args, **kwargs):
    return echo(self, *args, **kwargs)


@shared_task(name="errback")
def errback(request, error, traceback, **kwargs):
    observe("errback", request.id, kwargs, error=error)


@guarded()
def blocker(self, gate):
    record("start")
    wait_for_gate(gate)


@guarded()
def job(self, x=1):
    record("start", x=x, headers=shown(self.request.headers))


@shared_task(name="filler")
def filler(gate):
    record("start")
    wait_for_gate(gate)


@guarded(acks_late=True)
def late(self, gate):
    record("start")
    wait_for_gate(gate)


@guarded(merge=True)
def merging(self, x=1):
    record("start")


@guarded(lease="tenant-{tenant}")
def per_tenant(self, tenant, gate):
    record("start", leases=current_hold().leases)
    wait_for_gate(gate)


@guarded()
def again(self, how, left):
    record("start", left=left, retries=self.request.retries)
    if left and how == "send":
        self.apply_async([how, left - 1], task_id=self.request.id)
    elif left:
        self.signature_from_request(args=[how, left - 1]).apply_async()


@guarded()
def resumable(self, gate):
    """Its first attempt leaves a cursor for a retry, which the gate keeps from starting."""
    if self.request.retries and not gate_is_open(gate):
        raise Defer("test", retry_after=0.2)
    hold = current_hold()
    record("start", retries=self.request.retries, cursor=hold.cursor)
    if not self.request.retries:
        hold.checkpoint("half")
        raise self.retry(countdown=0)


def lease_from_a_row(row):
    record("lease asked", row=row)
    if gate_is_open(row):
        raise LookupError("The run has deleted this row.")
    return "heavy"


@guarded(lease=lease_from_a_row)
def delete_row(self, row):
    record("start")
    (site_directory() / "gates" / row).touch()


@guarded(acks_late=True, time_limit=3)  # The limit also applies to parking it.
def endless(self):
    record("start")
    wait_for_gate("never")


@guarded(acks_late=True)
def rejecting(self, times, gate=None):
    deaths = (self.request.headers or {}).get("x-death") or []
    count = sum(death["count"] for death in deaths if death["reason"] == "rejected")
    record("start", rejections=count)
    if count < times:
        if gate:
            wait_for_gate(f"{gate}-{count + 1}")
        raise Reject(requeue=False)
