"""The benchmarks measure what they say. Nothing here asserts how long anything took."""

import pytest

from benchmarks import throughput
from benchmarks.figures import interleaved, spread
from benchmarks.forecast import worst_wait
from benchmarks.incident.testimony import summarize
from benchmarks.sites import InvalidRunError


def entry(at, event, task="sync", pid=1, **fields):
    return {"at": at, "event": event, "task": task, "pid": pid, **fields}


def test_the_witness_gives_every_column():
    figures = summarize(
        [
            entry(0, "due"),
            entry(0, "slot-taken"),
            entry(0, "start"),
            # The first backup blocks a second process for 4 s, and a second falls due meanwhile.
            entry(1, "due", "backup"),
            entry(1, "slot-taken", "backup", pid=2),
            entry(3, "due", "backup"),
            entry(4.5, "end", finished=True),
            entry(5, "start", "backup", pid=2),
            entry(5.5, "slot-freed"),
            entry(6, "end", "backup", pid=2, finished=True),
            entry(6, "slot-freed", "backup", pid=2),
            # Still blocked when the replay ends, so it is the backlog.
            entry(7, "slot-taken"),
            entry(10, "over"),
            entry(11, "start"),
        ]
    )
    assert figures == {
        "backups_due": 2,
        "backups_run": 1,
        "long_jobs_finished": 1,
        "longest_wait": 4,
        "blocked": (4 + 1 + 3) / (4 * 10),
        "backlog": 1,
        "hand_off": 0.5,
    }


def test_a_backup_that_never_runs_waits_until_the_end():
    holds = [entry(0, "start"), entry(1, "end", finished=True), entry(2, "start")]
    figures = summarize([entry(0, "due"), entry(3, "due", "backup"), *holds, entry(10, "over")])
    assert (figures["backups_run"], figures["longest_wait"]) == (0, 7)


def test_a_lock_that_lets_runs_overlap_gets_no_figures():
    overlapping = [entry(1, "start"), entry(2, "start", "backup", pid=2)]
    with pytest.raises(InvalidRunError, match="overlapped"):
        summarize([entry(0, "due", "backup"), *overlapping, entry(3, "over")])


def test_each_contender_takes_each_place_in_turn():
    assert "".join(interleaved(list("abc"), 3)) == "abcbcacab"


def test_a_spread_is_the_median_and_the_range():
    assert spread([1, 9, 2], " s", 1) == "2.0 s (1.0 to 9.0)"


@pytest.mark.servers
def test_a_real_worker_drains_guarded_tasks():
    figures = throughput.drain(throughput.CONTENDERS["ours"], 20)
    table = throughput.report({"tasks": 20, "rounds": {"ours": [figures]}})
    assert f"{figures['per_second']:,.0f}" in table


def test_a_measured_wait_counts_as_far_as_the_forecast_could_see_it():
    waits = [("a", 0, 9), ("a", 8, 12), ("a", 15, 90), ("a", 30, 99), ("b", 10, 20)]
    assert [worst_wait(waits, "a", 10, until) for until in (14, 21)] == [4, 6]
