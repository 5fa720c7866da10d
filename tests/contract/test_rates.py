import pytest

from maintenance import Deferred, current_hold, hold, shared
from maintenance.models import Run
from maintenance.store.sweeping import apply_deploy
from maintenance.testing import busy
from tests.operator.command_tools import maintenance

from .stage import streak

API = shared("api")
HOUR = 3600


@pytest.fixture(autouse=True)
def _two_an_hour(settings):
    settings.MAINTENANCE = {"RATES": {"api": "2/h"}}


def runs_after(stage, seconds):
    stage.pass_time(seconds)
    stage.work()
    return len(stage.runs)


def test_no_period_sees_more_starts_than_the_rate(stage):
    fetch = stage.task("fetch", lease=API)
    stage.call(fetch)
    stage.pass_time(HOUR / 2)
    results = [stage.call(fetch) for _ in range(6)]
    assert [result.state for result in results] == ["SUCCESS"] + ["DEFERRED"] * 5
    assert results[1].info["reason"] == "rate-limited"
    assert runs_after(stage, HOUR / 2 - 60) == 2
    assert runs_after(stage, 61) == 3
    assert [runs_after(stage, HOUR / 2 + 1) for _ in range(4)] == [4, 5, 6, 7]
    starts = sorted(Run.objects.values_list("started_at", flat=True))
    assert min(third - first for first, third in zip(starts, starts[2:], strict=False)) >= HOUR
    assert streak("fetch") is None


def test_a_rate_combines_with_slots(stage):
    fetch = stage.task("fetch", lease="api")
    held = stage.start(fetch)
    assert stage.call(fetch).info["reason"] == "lease-held"
    stage.call(fetch)
    held.end()
    assert (runs_after(stage, 0), streak("fetch").reason) == (2, "rate-limited")
    assert runs_after(stage, HOUR + 1) == 3


def test_a_call_that_waits_for_a_rate_reserves_no_other_lease(stage):
    both = stage.task("both", lease=[API, "heavy"], max_wait=1)
    assert [stage.call(both).state for _ in range(3)] == ["SUCCESS", "SUCCESS", "DEFERRED"]
    assert stage.call(stage.task("backup")).state == "SUCCESS"


def test_a_call_with_two_rates_keeps_to_both(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api": "2/h", "burst": "1/10m"}}
    both = stage.task("both", lease=[API, shared("burst")])
    for _ in range(3):
        stage.call(both)
    assert [runs_after(stage, seconds) for seconds in (0, 601, 601, HOUR)] == [1, 2, 2, 3]


def test_a_pattern_gives_each_lease_its_own_rate_and_none_exempts(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api-*": "1/h", "api-own": None}}
    fetch = stage.task("fetch", lambda host: host, lease=shared("api-{host}"))
    states = [stage.call(fetch, host).state for host in ("a", "b", "a", "own", "own")]
    assert states == ["SUCCESS", "SUCCESS", "DEFERRED", "SUCCESS", "SUCCESS"]


def test_a_quiet_tenant_does_not_wait_for_a_busy_one_s_backlog(stage):
    served = []

    def serve(tenant):
        served.append(tenant)

    fetch = stage.task("fetch", serve, lease=API, key="{tenant}")
    for tenant in ["busy"] * 12 + ["quiet"]:
        stage.call(fetch, tenant)
    runs_after(stage, HOUR + 1)
    assert sorted(served) == ["busy"] * 3 + ["quiet"]


def test_blocks_and_direct_calls_count_and_are_refused(stage):
    fetch = stage.task("fetch", lease=API)
    with hold(API):
        pass
    fetch()
    with pytest.raises(Deferred, match="rate-limited"):
        fetch()
    with pytest.raises(Deferred, match="rate-limited"), hold("api"):
        pass


def test_a_block_waits_for_the_rate_with_no_sweeper(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api": "1/0.3s"}}
    for _ in range(3):
        with hold(API, wait=60):
            pass
    first, second, third = sorted(Run.objects.values_list("started_at", flat=True))
    assert min(second - first, third - second) >= 0.3 - 1e-6


def test_re_entering_a_hold_is_no_start(stage):
    fetch = stage.task("fetch", lease=API)
    with hold(API):
        for _ in range(3):
            fetch()
    assert [stage.call(fetch).state for _ in range(2)] == ["SUCCESS", "DEFERRED"]


def test_a_block_in_a_task_takes_a_rate_of_its_own(stage):
    def sync():
        for _ in range(3):
            with hold(API):
                stage.runs.append("request")

    assert isinstance(stage.call(stage.task("sync", sync)).result, Deferred)
    assert stage.runs == ["sync", "request", "request"]


def test_a_retry_is_a_start(stage):
    def flaky():
        raise task.retry(countdown=0)

    task = stage.task("flaky", flaky, lease=API, max_retries=9)
    stage.call(task)
    assert (runs_after(stage, 0), runs_after(stage, HOUR + 1)) == (2, 4)


def test_a_resumed_run_is_a_start(stage):
    def scan():
        if not current_hold().cursor:
            stage.call(stage.task("rival", lease="api"))
            current_hold().checkpoint(1)

    stage.call(stage.task("scan", scan, lease="api", time_slice=0))
    assert (runs_after(stage, 0), runs_after(stage, HOUR + 1)) == (2, 3)


def test_a_pause_holds_back_a_call_whose_rate_has_come(stage):
    fetch = stage.task("fetch", lease=API)
    for _ in range(3):
        stage.call(fetch)
    maintenance("pause", "--lease", "api", "--for", "9h")
    assert (runs_after(stage, HOUR + 1), streak("fetch").reason) == (2, "paused")
    maintenance("resume", "--lease", "api")
    assert runs_after(stage, 0) == 3


def test_a_cancelled_call_leaves_its_start_to_the_next(stage):
    fetch = stage.task("fetch", lease=API)
    results = [stage.call(fetch) for _ in range(5)]
    assert maintenance("cancel", results[2].id).code == 0
    runs_after(stage, HOUR + 1)
    assert [result.state for result in results[2:]] == ["REVOKED", "SUCCESS", "SUCCESS"]


def test_busy_neither_asks_nor_spends_the_rate(stage, settings):
    settings.MAINTENANCE = {"RATES": {"api": "1/h"}, "SLOTS": {"api": 3}}
    fetch = stage.task("fetch", lease="api")
    with busy("api"):
        assert stage.call(fetch).info["reason"] == "lease-held"
    stage.call(fetch)
    assert runs_after(stage, 0) == 1
    with busy("api"):
        pass
    assert (runs_after(stage, 0), runs_after(stage, HOUR + 1)) == (1, 2)


def test_restored_calls_wait_for_an_operator_and_then_for_the_rate(stage):
    fetch = stage.task("fetch", lease=API)
    for _ in range(5):
        stage.call(fetch)
    maintenance("restored", "mark")
    assert (runs_after(stage, HOUR + 1), streak("fetch").reason) == (2, "restored")
    maintenance("restored", "run")
    assert (runs_after(stage, 0), runs_after(stage, HOUR + 1)) == (4, 5)


@pytest.mark.parametrize(
    ("rates", "runs"), [({}, [8, 8]), ({"api": "4/h"}, [6, 8]), ({"api": "1/h"}, [3, 4])]
)
def test_a_deploy_that_changes_the_rate_applies_to_parked_calls(stage, settings, rates, runs):
    fetch = stage.task("fetch", lease=API)
    for _ in range(8):
        stage.call(fetch)
    settings.MAINTENANCE = {"RATES": rates}
    assert [runs_after(stage, HOUR + 1) for _ in runs] == runs


def test_a_deploy_that_adds_a_rate_applies_to_parked_calls(stage, settings):
    settings.MAINTENANCE = {}
    fetch = stage.task("fetch", lease=API)
    with busy("api"):
        for _ in range(5):
            stage.call(fetch)
        settings.MAINTENANCE = {"RATES": {"api": "2/h"}}
    assert [runs_after(stage, seconds) for seconds in (0, HOUR + 1, HOUR + 1)] == [2, 4, 5]


@pytest.mark.parametrize("rates", [{}, {"api": "100/h"}])
def test_a_raised_rate_serves_parked_calls_as_soon_as_a_new_worker_starts(stage, settings, rates):
    fetch = stage.task("fetch", lease=API)
    for _ in range(5):
        stage.call(fetch)
    settings.MAINTENANCE = {"RATES": rates}
    apply_deploy([])
    assert runs_after(stage, 0) == 5
