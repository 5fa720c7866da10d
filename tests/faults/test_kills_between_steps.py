"""A pool process is killed before and after each query, publish and result write in turn."""

import pytest

from tests.faults import tripwires
from tests.faults.steps import new_id, recorded, start_holder, starts

pytestmark = pytest.mark.servers("redis-server")


@pytest.fixture
def site(make_site):
    site = make_site(settings={"TRIPWIRES": True})
    site.worker(concurrency=8)
    return site


def hand_over(site, task, phase, step):
    """Pass a fresh lease from a holder to a waiter, with a kill at this step. Returns their ids."""
    holder, waiter = new_id(), new_id()
    tripwires.lay(site, holder if phase == "release" else waiter, phase=phase, step=step)
    start_holder(site, lease=holder, task_id=holder)
    site.send(task, kwargs={"lease": holder}, task_id=waiter)
    site.wait_until(
        lambda: any(site.witness.events(event, id=waiter) for event in ("left", "tripped")),
        "the waiter to be parked or killed",
    )
    site.open_gate(holder)
    return holder, waiter


def kill_at_every_step(site, task, phase):
    """Return a holder and a waiter for each step of the phase, once a rival has had each lease."""
    for _ in range(2):  # The first use of a database takes more steps.
        rehearsal = hand_over(site, task, phase, None)
        site.wait_for_event("left", id=rehearsal[1], state="SUCCESS")
    steps = [entry["name"] for entry in site.witness.events("step") if entry["id"] in rehearsal]
    assert {"inside transaction", "after commit"} <= set(steps)

    # By name too: with other calls waiting, a decision takes more steps than the rehearsal did.
    wires = [*range(len(steps)), *sorted(set(steps))]
    pairs = [hand_over(site, task, phase, step) for step in wires]
    site.wait_for_event("tripped", count=len(wires))
    for rival in [site.send("rival", kwargs={"lease": holder}) for holder, _ in pairs]:
        site.wait_for_state(rival, "SUCCESS")
    site.wait_until(
        lambda: not any("waiting_calls" in row for row in site.status()["tasks"]), "an empty queue"
    )
    return pairs


def assert_took_turns(site, holder, waiter):
    [end] = site.witness.events("end", id=holder)
    assert all(start["at"] > end["at"] for start in starts(site, waiter))


@pytest.mark.parametrize("phase", ["arrival", "wake"])
def test_late_acknowledged_call_runs_once_wherever_its_process_dies(site, phase):
    for holder, waiter in kill_at_every_step(site, "late", phase):
        site.wait_for_state(waiter, "SUCCESS")
        assert len(starts(site, waiter)) == 1
        assert_took_turns(site, holder, waiter)


def test_early_acknowledged_call_is_safe_from_the_commit_that_parks_it(site):
    for holder, waiter in kill_at_every_step(site, "waiter", "arrival"):
        steps = [entry["name"] for entry in site.witness.events("step", id=waiter)]
        parked = "after commit" in steps
        site.wait_for_state(waiter, "SUCCESS" if parked else "FAILURE")
        assert len(starts(site, waiter)) == parked
        assert_took_turns(site, holder, waiter)


def test_early_acknowledged_call_runs_or_is_recorded_as_lost_wherever_its_wake_dies(site):
    for _, waiter in kill_at_every_step(site, "waiter", "wake"):
        # Only a kill after the commit that takes the lease leaves the call to Celery.
        if site.witness.events("tripped", id=waiter, name="after commit"):
            assert (recorded(site, waiter), starts(site, waiter)) == (["lost"], [])
            site.wait_for_state(waiter, "FAILURE")
        else:
            assert (recorded(site, waiter), len(starts(site, waiter))) == (["succeeded"], 1)


def test_waiter_runs_once_wherever_the_releasing_process_dies(site):
    pairs = kill_at_every_step(site, "waiter", "release")

    assert site.witness.events("tripped", name="before publish")
    for holder, waiter in pairs:
        site.wait_for_state(waiter, "SUCCESS")
        assert len(starts(site, waiter)) == len(starts(site, holder)) == 1
        assert_took_turns(site, holder, waiter)
