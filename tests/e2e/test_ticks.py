"""Calls that real beat processes send."""

from itertools import pairwise

from tests.e2e.steps import DAY, TASKS, drain_queue, lease_held, wait_for_streak, wait_until_ok


def runs_of_backup(site):
    wait_until_ok(site, "backup")
    return site.witness.events("start", task="backup")


def test_100_ticks_behind_a_holder_leave_one_streak_and_one_run(site):
    site.worker()
    site.schedule("backup", every=0.03)
    with lease_held(site):
        beat = site.beat()
        first = wait_for_streak(site, "backup")
        wait_for_streak(site, "backup", count=100)
        beat.kill()
        drain_queue(site)

        streaks = site.streaks()
        assert list(streaks) == ["backup"]
        assert streaks["backup"]["deferred_since"] == first["deferred_since"]

    assert len(runs_of_backup(site)) == 1
    assert site.streaks() == {}


def test_ticks_of_celerys_own_scheduler_merge_too(new_site):
    entry = {"task": "backup", "schedule": 0.1}
    site = new_site(TASKS, settings={"CELERY_BEAT_SCHEDULE": {"nightly": entry}})
    site.worker()
    with lease_held(site):
        beat = site.beat(scheduler="celery.beat:PersistentScheduler")
        wait_for_streak(site, "backup", count=10)
        beat.kill()
        drain_queue(site)

    assert len(runs_of_backup(site)) == 1


def test_daily_task_runs_when_the_lease_frees(site):
    site.worker()
    site.schedule("backup", every=DAY)
    with lease_held(site):
        beat = site.beat()
        wait_for_streak(site, "backup")

    assert len(runs_of_backup(site)) == 1
    assert beat.log.count("Sending due task backup") == 1


def is_enabled(name):
    from django_celery_beat.models import PeriodicTask

    return PeriodicTask.objects.get(name=name).enabled


def test_one_off_tick_still_runs_after_beat_disabled_its_schedule(site):
    site.worker()
    site.schedule("backup", every=0.5, one_off=True)
    with lease_held(site):
        site.beat()
        wait_for_streak(site, "backup")
        site.wait_until(lambda: not site.call(is_enabled, "backup"), "beat to disable it")
        site.manage("maintenance", "sweep")

    assert len(runs_of_backup(site)) == 1


def test_ticks_that_differ_only_in_a_header_all_run(site):
    tenants = ["east", "north", "south"]
    site.worker()
    for tenant in tenants:
        site.schedule("backup", every=0.2, name=f"backup {tenant}", headers={"tenant": tenant})
    with lease_held(site):
        beat = site.beat()
        wait_for_streak(site, "backup", count=4 * len(tenants))
        beat.kill()
        drain_queue(site)

    assert sorted(run["tenant"] for run in runs_of_backup(site)) == tenants


def arrivals_that_ran():
    from maintenance.models import Run

    return sorted(Run.objects.values_list("arrived_at", flat=True))


def test_two_beats_with_min_interval_run_each_period_once(new_site):
    entry = {"task": "report", "schedule": 3}
    site = new_site(TASKS, settings={"CELERY_BEAT_SCHEDULE": {"report": entry}})
    site.worker()
    beats = [site.beat(scheduler="celery.beat:PersistentScheduler", wait=False) for _ in range(2)]

    site.wait_until(
        lambda: all(beat.log.count("Sending due task report") >= 3 for beat in beats),
        "both beats to tick three times",
    )
    site.wait_until(lambda: len(site.call(arrivals_that_ran)) >= 3, "three runs")

    # Whatever the phase between the beats, running both ticks makes a gap of 1.5 s or less.
    gaps = [later - earlier for earlier, later in pairwise(site.call(arrivals_that_ran))]
    assert min(gaps) >= 2.5
