import time

import pytest

TIME_SLICE = 2  # That of long_sync.


def assert_each_unit_ran_once(site, call):
    site.open_gate("synced")
    units = site.result(call)
    assert [unit["number"] for unit in site.witness.events("unit")] == list(range(units))


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_warm_shutdown_parks_the_job_and_another_worker_resumes_it(site, pool):
    first = site.worker(pool=pool)
    call = site.send("long_sync", [0.05])
    site.wait_for_event("unit", count=3)

    assert first.stop() == 0
    assert site.state(call) == "DEFERRED"
    assert site.streaks()["long_sync"]["count"] >= 1

    second = site.worker(pool=pool)
    assert site.wait_for_event("unit", worker=second.name)["number"] >= 3
    assert_each_unit_ran_once(site, call)


def test_backup_behind_an_endless_sync_waits_one_slice_and_one_unit(site):
    site.worker()
    sent_at = time.time()
    sync = site.send("long_sync", [0.5])
    slice_end = site.wait_for_event("unit")["at"] + TIME_SLICE

    assert site.result(site.send("backup")) == "backed up"

    (started,) = site.witness.events("start", task="backup")
    deferred = site.witness.events("deferred", task="backup")[0]
    due = max(slice_end, deferred["at"])
    late_units = [unit for unit in site.witness.events("unit") if due < unit["at"] < started["at"]]
    assert started["at"] >= sent_at + TIME_SLICE
    assert len(late_units) <= 1

    site.wait_until(
        lambda: site.witness.events("unit")[-1]["at"] > started["at"], "the sync to resume"
    )
    assert_each_unit_ran_once(site, sync)


def test_an_operator_sees_a_run_advance_and_stops_it(site):
    site.worker()
    call = site.send("long_sync", [0.05])
    site.wait_for_event("unit", count=3)
    assert f"Call {call} is running: " in site.manage("maintenance", "why", "long_sync").stdout

    site.manage("maintenance", "cancel", call)

    site.wait_for_state(call, "REVOKED")
    assert site.task_status("long_sync")["state"] == "new"
    assert site.result(site.send("backup")) == "backed up"
