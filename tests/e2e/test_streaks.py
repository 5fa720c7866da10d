from tests.e2e.steps import lease_held, wait_for_streak


def test_streak_survives_a_worker_restart_and_failed_runs_until_a_success(site):
    site.worker(queues=["elsewhere"], concurrency=1, wait=False)
    worker = site.worker(concurrency=1)
    site.schedule("fragile", every=0.5)

    with lease_held(site, queue=site.queue("elsewhere")):
        site.beat()
        since = wait_for_streak(site, "fragile")["deferred_since"]

        assert worker.stop() == 0
        count = site.streaks()["fragile"]["count"]
        site.worker(concurrency=1)
        assert wait_for_streak(site, "fragile", count + 1)["deferred_since"] == since

    # The worker has one slot, so by the second failure it has recorded the first.
    site.wait_for_event("failed", count=2)
    assert site.streaks()["fragile"]["deferred_since"] == since

    site.open_gate("repaired")
    site.wait_for_event("succeeded", count=2)
    assert "fragile" not in site.streaks()
    assert "last_success_at" in site.task_status("fragile")
