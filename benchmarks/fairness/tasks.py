from celery import signals

from benchmarks import guards
from benchmarks.fairness.work import work
from maintenance import shared
from maintenance.celery.incoming import woken_call
from tests.harness.inside import record

guards.lease("io", work, ["io", "tenant-{tenant}"])
guards.lease("shared", work, "one", key="{tenant}")
guards.lease("serial", work, "one")
guards.lease("limited", work, "one", rate_limit="1/m")
guards.lease("own", work, "tenant-{tenant}")
guards.lease("resumed", work, "tenant-{tenant}")
guards.lease("rated", work, shared("api"), key="{tenant}")
guards.unguarded("plain", work, None)


@signals.task_received.connect
def _count_wake(request, **_):
    if request.name == "resumed" and woken_call(request.message):
        record("wake")
