"""A deferral changes when a workflow finishes, and nothing else about it."""

import uuid

import pytest
from celery import chain, chord, group, signature

from tests.e2e.steps import lease_held, send_deferred


@pytest.fixture
def site(running_site):
    return running_site


@pytest.fixture
def watched():
    """The id of the call that a test expects to be deferred."""
    return str(uuid.uuid4())


@pytest.fixture(params=["free", "deferred"])
def run(request, site, watched):
    """Send a canvas and return its result, with or without deferring the watched call."""

    def run(canvas):
        if request.param == "free":
            return site.result(site.send(canvas))
        with lease_held(site):
            call = site.send(canvas)
            site.wait_for_state(watched, "DEFERRED")
            assert site.state(call) in {"PENDING", "DEFERRED"}
        return site.result(call)

    return run


def s(task, *args, task_id=None, **kwargs):
    options = {"task_id": task_id} if task_id else {}
    return signature(task, args, kwargs, options)


def test_chain_continues_from_its_first_task(run, watched):
    assert run(chain(s("add", 1, 2, task_id=watched), s("double"), s("add", 10))) == 16


def test_chain_continues_from_a_middle_task(run, watched):
    assert run(chain(s("double", 4), s("add", 1, task_id=watched), s("double"))) == 18


def test_chord_collects_its_header(run, watched):
    header = [s("double", 50), s("add", 1, 1, task_id=watched), s("add", 10, 10)]
    assert run(chord(header, s("total"))) == 122


def test_chord_keeps_the_order_of_its_header(run, watched):
    header = [s("add", 0, 1, task_id=watched), s("double", 1), s("add", 0, 3)]
    assert run(chord(header, s("add", [4]))) == [1, 2, 3, 4]


def test_chord_runs_its_body(run, watched):
    assert run(chord([s("double", 1), s("double", 2)], s("total", task_id=watched))) == 6


def test_chain_fans_out_into_a_group(run, watched):
    fan_out = group(s("add", 1), s("double"))
    assert run(chain(s("add", 2, 3, task_id=watched), fan_out, s("total"))) == 16


def test_link_is_called_once_with_the_result(run, site, watched):
    call = s("add", 2, 3, task_id=watched)
    call.link(s("on_success", label=watched))
    call.link_error(s("on_error", label=watched))

    assert run(call) == 5

    site.wait_for_event("linked", label=watched)
    assert [event.get("result") for event in site.witness.events("linked", label=watched)] == [5]


def test_link_error_is_called_once_with_the_error(run, site, watched):
    call = s("divide", 1, 0, task_id=watched)
    call.link(s("on_success", label=watched))
    call.link_error(s("on_error", label=watched))

    assert isinstance(run(call), ZeroDivisionError)

    site.wait_for_event("linked", label=watched)
    errors = [event.get("error") for event in site.witness.events("linked", label=watched)]
    assert errors == ["ZeroDivisionError"]


@pytest.mark.parametrize("task", ["retry_twice", "autoretry_twice"])
def test_every_retry_is_still_available(run, site, watched, task):
    assert run(chain(s(task, task_id=watched), s("double"))) == 4
    assert [event["retries"] for event in site.witness.events("attempt", id=watched)] == [0, 1, 2]


def test_a_deferred_retry_keeps_its_retry_count(site, watched):
    call = site.send("retry_twice", [watched])
    site.wait_for_event("attempt", id=call)
    rival = send_deferred(site, "blocker", [f"{watched}-rival"])

    site.open_gate(watched)
    try:
        site.wait_for_event("start", id=rival)
        site.wait_for_event("deferred", id=call)
    finally:
        site.open_gate(f"{watched}-rival")

    assert site.result(call) == 2
    assert [event["retries"] for event in site.witness.events("attempt", id=call)] == [0, 1, 2]


def test_replacement_under_the_same_id_and_lease_runs(run, watched):
    assert run(chain(s("replace_with_task", task_id=watched), s("double"))) == 84


def test_replacement_by_a_group_runs(run, watched):
    assert run(chain(s("replace_with_group", task_id=watched), s("total"))) == 6
