import pytest

from maintenance import Deferred, LeaseLost, current_hold, hold, shared
from maintenance.models import Claim, Run
from maintenance.testing import busy
from tests.operator.command_tools import maintenance

from .stage import state, streak

DB = shared("db")


def test_shared_holders_run_together_and_never_beside_a_plain_one(stage):
    reader, dump = stage.task("reader", lease=DB), stage.task("dump", lease="db")
    holders = [stage.start(reader) for _ in range(3)]
    assert len({held.hold.fence for held in holders}) == 3
    dumping = stage.expect(dump)
    stage.work()
    for held in holders:
        assert (stage.messages(), streak("dump").blocked_by) == ([], "reader")
        held.end()
    stage.run_held(dumping, stage.messages())

    late = [stage.call(reader) for _ in range(5)]
    assert {(result.info["reason"], result.info["blocked_by"]) for result in late} == {
        ("lease-held", "dump")
    }
    dumping.end()
    stage.work()
    assert [result.state for result in late] == ["SUCCESS"] * 5
    assert list(Run.objects.order_by("fence").values_list("shared", flat=True)) == (
        [True] * 3 + [False] + [True] * 5
    )
    assert not Claim.objects.exists()


def test_a_stream_of_shared_calls_cannot_starve_the_plain_one(stage):
    reader = stage.task("reader", lease=DB)
    held = stage.start(reader)
    stage.call(stage.task("dump", lease="db"))
    assert stage.call(reader).info["reason"] == "queued-behind"
    held.end()
    stage.work()
    assert stage.runs == ["reader", "dump", "reader"]


def test_a_stream_of_plain_calls_cannot_starve_a_shared_one(stage):
    dump = stage.task("dump", lease="db")
    held = stage.start(dump)
    stage.call(stage.task("reader", lease=DB))
    stage.call(dump)
    held.end()
    stage.work()
    assert stage.runs == ["dump", "reader", "dump"]


def test_calls_that_waited_are_let_in_together(stage):
    reader = stage.task("reader", lease=DB)
    with busy("db"):
        waiting = [stage.expect(reader) for _ in range(6)]
        stage.work()
    by_id = {held.result.id: held for held in waiting}
    for _ in waiting:  # none of them ends
        wake = stage.messages()[0]
        stage.run_held(by_id.pop(wake.headers["id"]), [wake])
    assert by_id == {}


def test_a_shared_holder_takes_no_slot_and_leaves_none_free(stage, settings):
    settings.MAINTENANCE = {"SLOTS": {"db": 2}}
    writer, reader = stage.task("writer", lease="db"), stage.task("reader", lease=DB)
    writing = stage.start(writer)
    assert stage.call(reader).state == "DEFERRED"
    writing.end()
    stage.work()
    for _ in range(3):
        stage.start(reader)
    assert stage.call(writer).state == "DEFERRED"


def test_a_list_mixes_shared_and_plain_leases(stage):
    export = stage.task("export", lambda tenant: None, lease=[DB, "tenant-{tenant}"])
    with busy(DB, "tenant-1"):
        results = [stage.call(export, tenant) for tenant in (1, 2)]
        assert [result.state for result in results] == ["DEFERRED", "SUCCESS"]
    stage.work()
    assert set(Run.objects.values_list("lease", "shared")) == {
        ("db", True),
        ("tenant-1", False),
        ("tenant-2", False),
    }


@pytest.mark.parametrize(
    "lease",
    [
        shared("db-{tenant}"),
        lambda tenant: shared(f"db-{tenant}"),
        lambda tenant: [shared(f"db-{tenant}")],
    ],
)
def test_a_template_or_a_callable_gives_a_shared_name(stage, lease):
    reader = stage.task("reader", lambda tenant: current_hold().leases, lease=lease)
    with busy(shared("db-1"), "db-2"):
        results = [stage.call(reader, tenant) for tenant in (1, 2)]
        assert [result.state for result in results] == ["SUCCESS", "DEFERRED"]
    stage.work()
    assert [result.result for result in results] == [["db-1"], ["db-2"]]


def test_templates_that_fill_to_one_name_take_it_plain(stage):
    copy = stage.task("copy", lambda a, b: None, lease=[shared("db-{a}"), "db-{b}"])
    with busy(shared("db-1")):
        assert [stage.call(copy, 1, b).state for b in (2, 1)] == ["SUCCESS", "DEFERRED"]


def test_a_callable_that_misuses_shared_fails_its_call(stage):
    result = stage.call(stage.task("reader", lease=lambda: shared(["a"])))
    assert (str(result.result), state("reader")) == (
        "shared() takes one lease name, not list.",
        "failing",
    )


def test_blocks_and_direct_calls(stage):
    reader, dump = stage.task("reader", lease=DB), stage.task("dump", lease="db")
    with busy(DB, by="report"):
        with hold(DB) as held:
            assert held.leases == ("db",)
        assert reader() == "reader done"
        with pytest.raises(Deferred, match="report"):
            dump()
    with busy("db"), pytest.raises(Deferred, match="lease-held"), hold(DB):
        pass


def test_busy_refuses_a_lease_that_is_held_the_other_way(stage):
    for outer, inner in ((DB, "db"), ("db", DB)):
        with busy(outer), pytest.raises(AssertionError, match="in use"), busy(inner):
            pass
    with busy(DB), busy(DB):
        assert Claim.objects.count() == 2
    assert not Claim.objects.exists()


def test_a_shared_hold_is_re_entered_past_a_plain_waiter(stage):
    reader = stage.task("reader", lease=DB)
    with hold(DB) as outer:
        stage.call(stage.task("dump", lease="db"))
        with hold(DB) as inner:
            assert (inner.fence, reader()) == (outer.fence, "reader done")
    stage.work()
    assert stage.runs == ["reader", "dump"]


def test_a_plain_hold_covers_shared_and_plain_calls_within_it(stage):
    with hold("db") as outer, hold(DB), hold("db") as inner:
        assert inner.fence == outer.fence


def test_the_plain_lease_is_refused_at_once_inside_a_shared_hold(stage):
    dump = stage.task("dump", lease="db", direct_wait=600)
    with hold(DB), hold("other"):
        with pytest.raises(RuntimeError, match="inside a hold that shares it"):
            dump()
        with pytest.raises(RuntimeError, match="'db'"), hold(["a", "db"], wait=600):
            pass
    assert streak("dump") is None
    assert isinstance(stage.call(stage.task("reader", dump, lease=DB)).result, RuntimeError)


def test_a_dead_shared_holder_is_taken_over_by_the_plain_waiter(stage):
    dead = [stage.start(stage.task(f"dead{n}", lease=DB, lease_ttl=1000)).die() for n in range(4)]
    alive = stage.start(stage.task("alive", lease=DB))
    result = stage.call(stage.task("dump", lease="db"))
    stage.pass_time(1001)
    assert stage.messages() == []
    alive.end()
    stage.work()
    assert result.state == "SUCCESS"
    assert Run.objects.filter(result="lost").count() == 4
    with pytest.raises(LeaseLost):
        dead[0].hold.checkpoint()


def test_a_dead_shared_holder_that_blocks_nobody_is_lost_after_another_ttl(stage):
    stage.start(stage.task("reader", lease=DB, lease_ttl=1000)).die()
    stage.pass_time(1001)
    assert (state("reader"), Run.objects.count()) == ("failing", 0)
    stage.pass_time(1000)
    assert Run.objects.get().result == "lost"


def test_a_shared_run_steps_aside_for_a_plain_waiter_only(stage):
    rivals = [stage.task("reader", lease=DB), stage.task("dump", lease="db")]

    def scan():
        for unit in range(current_hold().cursor or 0, 2):
            stage.call(rivals[unit])
            current_hold().checkpoint(unit + 1)

    result = stage.call(stage.task("scan", scan, lease=DB, time_slice=0))
    stage.work()
    assert (stage.runs, result.state) == (["scan", "reader", "dump", "scan"], "SUCCESS")


def test_restored_calls_are_still_shared(stage):
    reader = stage.task("reader", lease=DB)
    with busy("db"):
        results = [stage.call(reader) for _ in range(4)]
        maintenance("restored", "mark")
    with busy(DB):
        stage.work()
        assert stage.runs == []
        maintenance("restored", "run")
        stage.work()
        assert [result.state for result in results] == ["SUCCESS"] * 4


def test_shared_holds_from_a_backup_end_without_an_alarm(stage):
    for number in range(3):
        stage.start(stage.task(f"reader{number}", lease=DB, lease_ttl=1000)).die()
    maintenance("restored", "mark")
    result = stage.call(stage.task("dump", lease="db"))
    stage.pass_time(1001)
    stage.work()
    assert (result.state, maintenance("check").code) == ("SUCCESS", 0)


def test_a_deploy_from_plain_to_shared_applies_to_parked_calls(stage, settings):
    reader = stage.task("reader", lease="db")
    with busy("db"):
        for _ in range(4):
            stage.call(reader)
        settings.MAINTENANCE = {"TASKS": {"reader": {"lease": DB}}}
    stage.work()
    assert list(Run.objects.values_list("shared", "result")) == [(True, "succeeded")] * 4


def test_a_deploy_from_shared_to_plain_lets_no_woken_call_run_beside_another(stage, settings):
    reader = stage.task("reader", lease=DB)
    with busy("db"):
        first = stage.expect(reader)
        stage.work()
        later = [stage.call(reader) for _ in range(3)]
    settings.MAINTENANCE = {"TASKS": {"reader": {"lease": "db"}}}
    wakes = stage.messages()
    assert len(wakes) > 1
    stage.execute(wakes[1:])
    stage.run_held(first, stage.messages()[:1])
    ran = len(stage.runs)
    stage.work()
    assert len(stage.runs) == ran
    first.end()
    stage.work()
    assert [result.state for result in later] == ["SUCCESS"] * 3
    assert not Run.objects.filter(shared=True).exists()
