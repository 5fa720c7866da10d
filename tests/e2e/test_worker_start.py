"""What a worker makes of the project's configuration."""

from tests.e2e.steps import TASKS, lease_held, send_deferred


def test_setting_guards_a_task_of_another_package(new_site):
    site = new_site(TASKS, settings={"MAINTENANCE": {"TASKS": {"foreign": {"lease": "heavy"}}}})
    site.worker()
    with lease_held(site):
        call = send_deferred(site, "foreign")
        assert site.task_status("foreign")["state"] == "waiting"
        assert not site.witness.events("start", id=call)

    assert site.result(call) == "foreign result"


def test_lease_template_that_names_no_argument_stops_the_worker(new_site):
    worker = new_site("tests.e2e.misspelt_tasks").worker(wait=False)

    assert worker.wait() != 0
    assert "sync_tenant" in worker.log
    assert "tenant_key" in worker.log
    assert " ready." not in worker.log
