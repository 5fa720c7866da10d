"""Result backends and Sentry see a deferral for what it is."""

import signal

import psutil
import pytest

from tests.faults import redis_broker, tripwires
from tests.faults.steps import finish, new_id, park, start_holder, starts

pytestmark = pytest.mark.servers("redis-server")

DAY = 24 * 60 * 60
ENDINGS = [("tracked", "SUCCESS"), ("failing", "FAILURE")]


@pytest.fixture(params=["django-celery-results", "redis"])
def site(request, make_site):
    backend = {} if request.param == "redis" else {"CELERY_RESULT_BACKEND": "django-db"}
    return make_site(settings={"TRIPWIRES": True, **backend})


@pytest.mark.parametrize("step", ["after commit", "before encoding"])
def test_late_deferred_does_not_overwrite_a_final_state(site, step):
    """The process that parks a call is frozen until that call has been woken and has ended."""
    site.worker(concurrency=4)
    holder, calls = start_holder(site), {}
    for task, state in ENDINGS:
        call = new_id()
        tripwires.lay(site, call, phase="arrival", step=step, action=signal.SIGSTOP)
        site.send(task, task_id=call)
        calls[call] = state, psutil.Process(site.wait_for_event("tripped", id=call)["pid"])
    finish(site, holder)
    for call, (state, _) in calls.items():
        site.wait_for_state(call, state)

    for call, (_, parker) in calls.items():
        parker.resume()
        site.wait_for_event("left", id=call, state="IGNORED")

    assert [site.state(call) for call in calls] == [state for _, state in ENDINGS]


def test_duplicate_wake_does_not_overwrite_a_final_state(site, redis):
    site.worker(concurrency=1, wait=False)
    worker = site.worker(concurrency=1, queues=["other"])
    for task, state in ENDINGS:
        holder, call = start_holder(site), park(site, task, queue=site.queue("other"))
        site.call(set_consuming, worker.name, site.queue("other"), False)
        finish(site, holder)
        wake = redis_broker.next_message(redis, site, "other")
        site.call(set_consuming, worker.name, site.queue("other"), True)
        site.wait_for_state(call, state)
        outcome = repr(site.info(call))

        redis_broker.put(redis, site, wake, "other")

        site.wait_for_event("spare", id=call)
        redis_broker.wait_until_empty(redis, site, "other")
        assert (site.state(call), repr(site.info(call))) == (state, outcome)
        assert len(starts(site, call)) == 1


def set_consuming(worker, queue, consuming):
    from celery import current_app

    control = current_app.control
    change = control.add_consumer if consuming else control.cancel_consumer
    assert change(queue, destination=[worker], reply=True, timeout=30)


def test_sentry_takes_a_deferral_or_yield_for_neither_an_error_nor_a_success(make_site):
    site = make_site(settings={"SENTRY": True})
    site.worker(concurrency=3)
    site.schedule("stepwise", DAY, args=["go"])
    site.schedule("hesitant", DAY, args=["go"], kwargs={"lease": "another"})
    site.beat()
    site.wait_for_event("unit")
    site.wait_for_event("end", task="hesitant", how="Defer")
    holder = start_holder(site)
    site.wait_for_event("end", task="stepwise", how="StepAside")
    site.schedule("waiter", DAY)
    site.wait_for_event("left", task="waiter", state="IGNORED")

    def check_ins(task):
        return [entry["status"] for entry in site.witness.events("check-in", monitor=task)]

    tasks = ("waiter", "stepwise", "hesitant")
    assert [check_ins(task) for task in tasks] == [["in_progress"]] * 3

    site.open_gate("go")
    finish(site, holder)
    for task in tasks:
        site.wait_for_event("check-in", monitor=task, status="ok")
    assert [check_ins(task) for task in tasks] == [["in_progress", "ok"]] * 3

    # A real failure does get through, and is the only one.
    site.send("failing")
    site.wait_for_event("span", name="failing", status="error")
    for task in tasks:
        site.wait_for_event("span", name=task)
    assert [entry["what"] for entry in site.witness.events("sentry error")] == ["OSError"]
    assert {entry["name"] for entry in site.witness.events("span", status="error")} == {"failing"}
