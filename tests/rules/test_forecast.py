"""The forecast's simulation, on scenarios made by hand."""

from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maintenance.forecast.load import loads
from maintenance.forecast.outlook import outlooks
from maintenance.forecast.scenario import Pace, Scenario, Series, groups_of
from maintenance.forecast.simulation import play
from maintenance.rules import jobs
from maintenance.rules.calls import Call, Kind, Origin
from maintenance.rules.options import Options
from maintenance.rules.rates import Rate
from maintenance.rules.records import Pause, Scope
from maintenance.rules.schedules import Schedule
from maintenance.rules.window import window_text

from .world import World

HOUR, DAY = 3600, 86400
MIDNIGHT = 12 * DAY
PLENTY = 10**7


def window(minutes=range(60), hours=range(24)):
    return window_text("UTC", minutes, hours, range(7), range(1, 32), range(1, 13))


def job(name, hold, *, every=DAY, at=0, leases=("heavy",), expires_in=None, **options):
    """A schedule and its history. `hold` is None for a job that has none."""
    pace = Pace(hold, options.pop("yields_after", None)) if hold else None
    task = options.pop("task", name)
    shared = tuple(lease for lease in options.pop("shared", ()) if lease in leases)
    origin = Origin(schedule=name, twin=f"{name:-<32}")
    options = Options(lease_ttl=1e9, **options)
    tick = Call("", task, Kind.TICK, options, leases, "", jobs.keyed(task, name), origin=origin)
    return Series(
        replace(tick, shared=shared), Schedule(every=every), MIDNIGHT + at, expires_in
    ), pace


def scenario(*entries, length=DAY, slots=None, **more):
    return Scenario(
        now=MIDNIGHT,
        end=MIDNIGHT + length,
        slots=lambda lease: (slots or {}).get(lease, 1),
        series=[series for series, _ in entries],
        paces={series.tick.job.id: pace for series, pace in entries if pace},
        **more,
    )


def played(whole, effort):
    return play(whole.parts(), effort)


def forecast(*entries, effort=PLENTY, **more):
    return {one.call.job.name: one for one in outlooks(played(scenario(*entries, **more), effort))}


def load(*entries, **more):
    return {one.lease: one for one in loads(scenario(*entries, **more))}


def test_it_says_who_will_starve_when_and_behind_whom():
    found = forecast(job("sync", 2 * HOUR, at=HOUR), job("backup", 60, at=2 * HOUR, max_wait=600))
    backup, sync = found.values()
    assert (backup.verdict, backup.worst_wait, backup.at_least) == ("starves", HOUR, False)
    assert (backup.waits_from, backup.blame) == (MIDNIGHT + 2 * HOUR, {"sync": HOUR})
    assert (sync.verdict, sync.worst_wait, sync.blame) == ("ok", 0, {})


def test_a_job_that_yields_makes_way_after_its_slice_and_still_does_all_its_work():
    sync = job("sync", 1000, time_slice=100, yields_after=5)
    (part,) = played(scenario(sync, job("a", 10, at=20), job("b", 10, at=500)), PLENTY)
    turns = [(t.call.task, t.start - MIDNIGHT, t.end - MIDNIGHT) for t in part.turns]
    assert turns == [
        *[("sync", 0, 105), ("a", 105, 115), ("sync", 115, 505)],
        *[("b", 505, 515), ("sync", 515, 1020)],
    ]


def test_paused_and_closed_time_do_not_count_but_the_rush_after_them_does():
    pause = Pause(Scope.LEASE, "heavy", MIDNIGHT - 5, MIDNIGHT + 5 * HOUR)
    night = job("night", 60, leases=("other",), window=window(hours=[22]))
    found = forecast(job("a", 900), job("b", 900, at=1), night, pauses=[pause])
    assert {name: one.worst_wait for name, one in found.items()} == {"b": 900, "a": 0, "night": 0}
    assert found["b"].blame == {"a": 900}


def test_a_wait_that_outlasts_the_forecast_is_a_lower_bound():
    backup = forecast(job("sync", 3 * DAY), job("backup", 1, at=HOUR))["backup"]
    assert (backup.verdict, backup.worst_wait, backup.at_least) == ("starves", 23 * HOUR, True)


def test_a_job_with_no_history_is_not_guessed_at_and_leaves_its_rivals_unsure():
    entries = job("new", None, at=10), job("old", 60), job("apart", 60, leases=("other",))
    found = forecast(*entries)
    assert {name: one.verdict for name, one in found.items()} == {
        "new": "no-history", "old": "unsure", "apart": "ok",
    }  # fmt: skip
    assert [one.verdict for one in load(*entries).values()] == ["unsure", "ok"]
    assert forecast(job("new", None, at=10), job("old", 2 * HOUR))["new"].verdict == "starves"


def test_a_busy_lease_is_cut_short_alone_and_never_called_healthy():
    busy = [job(name, 0.7, every=1) for name in "ab"]
    entries = *busy, job("late", 1, at=20 * HOUR), job("apart", 60, every=HOUR, leases=("other",))
    cut, whole = played(scenario(*entries), 2000)
    assert (MIDNIGHT < cut.until < MIDNIGHT + HOUR, whole.until) == (True, MIDNIGHT + DAY)
    verdicts = {name: one.verdict for name, one in forecast(*entries, effort=2000).items()}
    assert verdicts == {"a": "unsure", "b": "unsure", "late": "unsure", "apart": "ok"}
    assert load(*entries)["heavy"].verdict == "overloaded"


def test_a_short_look_goes_on_only_until_those_who_wait_now_have_started():
    planned = scenario(job("sync", HOUR), job("backup", 60, every=600, at=1))
    world = Punctual(planned, {})
    world.run_until(MIDNIGHT + 10)
    (part,) = play(world.scenario().parts(), PLENTY, enough=MIDNIGHT + 20)
    assert list(part.starts.values()) == [(MIDNIGHT + HOUR, None)]
    assert part.until == MIDNIGHT + HOUR + 1


def test_work_that_repeats_is_decided_only_once():
    hourly = [job(f"job{n}", 60, every=HOUR) for n in range(10)]
    (one_hour,) = played(scenario(*hourly, length=HOUR), 200)
    (day,) = played(scenario(*hourly), 600)
    assert (one_hour.is_sure, day.is_sure, len(day.turns)) == (False, True, 240)


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, 144),
        ({"min_interval": 1500}, 48),
        ({"window": window(hours=[2, 3])}, 13),  # with the one that has waited since midnight
    ],
)
@pytest.mark.parametrize("kind", ["interval", "crontab"])
def test_load_counts_only_the_ticks_that_would_run(options, runs, kind):
    series, pace = job("sync", 60, every=600, **options)
    if kind == "crontab":
        series = series._replace(schedule=Schedule(calendar=lambda moment: moment + 600))
    found = load((series, pace), slots={"heavy": 2})["heavy"]
    assert found.total == pytest.approx(
        runs * 60 / DAY / 2, abs=60 / DAY / 2 * ("window" in options)
    )


def test_a_short_forecast_does_not_take_one_long_run_for_an_overload():
    found = load(job("backup", 3 * HOUR), length=HOUR)["heavy"]
    assert (found.verdict, found.total) == ("ok", 3 / 24)


def test_shared_holders_wait_only_for_a_plain_one():
    readers = [job(f"r{n}", 1800, every=HOUR, shared=["heavy"]) for n in range(3)]
    assert {one.worst_wait for one in forecast(*readers).values()} == {0}
    assert (load(*readers)["heavy"].total, len(scenario(*readers).parts())) == (0, 3)

    entries = *readers, job("dump", HOUR, at=600)
    found = forecast(*entries)
    assert (found["dump"].worst_wait, found["r0"].blame) == (1200, {"dump": 1800})
    assert load(*entries)["heavy"].total == pytest.approx(0.5 + 1 / 24)


def test_a_rate_makes_calls_wait_and_can_be_overloaded():
    rates = {"heavy": Rate(2, 600)}.get
    calls = [job(f"c{n}", 1, every=HOUR, at=n, shared=["heavy"]) for n in range(13)]
    last = forecast(*calls[:3], rates=rates)["c2"]
    assert (last.worst_wait, last.blame) == (599, {"rate-limited": 599})
    assert [load(*calls[:n], rates=rates)["heavy"].verdict for n in (12, 13)] == [
        "ok",
        "overloaded",
    ]


def test_a_job_that_stays_in_its_window_resumes_the_next_night():
    def holds(**pace):
        series, _ = job("night", 1, every=9 * DAY, window=window(hours=[0, 1]), stay_in_window=True)
        (part,) = played(scenario((series, Pace(3 * HOUR, **pace)), length=2 * DAY), PLENTY)
        return [(turn.start - MIDNIGHT, turn.end - MIDNIGHT) for turn in part.turns]

    assert holds() == [(0, 2 * HOUR), (DAY, DAY + HOUR)]
    assert holds(yields_after=60) == [(0, 2 * HOUR + 60), (DAY, DAY + HOUR - 60)]
    assert holds(overstays=True) == [(0, 3 * HOUR)]


def test_leases_are_linked_through_any_chain_of_calls():
    group = groups_of([("a",), ("b", "c"), ("d", "e"), ("c", "d"), ()])
    assert len({group[lease] for lease in "bcde"} - {group["a"]}) == 1


class Punctual(World):
    """Beat and workers that are never late, and bodies that always take the same time."""

    def __init__(self, planned, slots):
        super().__init__(slots)
        self.rates = planned.rates
        self.memory.time, self.planned = planned.now, planned
        self.memory.all_pauses += planned.pauses
        self.due = [series.first_at for series in planned.series]
        self.ends, self.numbers = {}, count()

    def run_until(self, end):
        while True:
            ending = min(self.ends, key=self.ends.get, default=None)
            moments = [self.ends.get(ending, end), self.memory.next_timer(), *self.due]
            self.memory.time = max(self.now, min(end, *moments))
            if self.now == end:
                return
            first, begun = moments.index(min(moments)), len(self.starts)
            if first == 0:
                del self.ends[ending]
                self.finish(self.memory.stored[ending])
            elif first == 1:
                self.decide(lambda d: list(map(d.calls.touch, d.calls.among(self.memory.due(99)))))
            else:
                self.tick(first - 2)
            self.deliver_all()
            for call in self.starts[begun:]:
                self.ends[call.id] = self.now + self.planned.paces[call.job.id].work

    def tick(self, number):
        series = self.planned.series[number]
        self.due[number] += series.schedule.every
        expires_at = series.expires_in and self.now + series.expires_in
        self._arrive(
            replace(series.tick, id=f"{next(self.numbers)}:0", expires_at=expires_at), None
        )

    def scenario(self):
        return replace(
            self.planned,
            now=self.now,
            series=[
                series._replace(first_at=due, succeeded_at=self.succeeded_at(series))
                for series, due in zip(self.planned.series, self.due, strict=True)
            ],
            calls=list(self.memory.stored.values()),
            start_logs=dict(self.memory.start_logs),
            streaks=dict(self.memory.streak_rows),
            work_left={call_id: end - self.now for call_id, end in self.ends.items()},
        )

    def succeeded_at(self, series):
        own = (run.call for run in self.runs if run.call.job == series.tick.job)
        return max((call.arrived_at for call in own), default=None)


schedules = st.fixed_dictionaries(
    {
        "task": st.sampled_from(["sync", "backup", "index"]),
        "hold": st.integers(1, 70),
        "every": st.sampled_from([60, 120, 120, 180, 97]),
        "at": st.sampled_from([0, 0, 7, 30]),
        "leases": st.sampled_from([("a",), ("a",), ("b",), ("a", "b")]),
        "shared": st.sampled_from([(), (), ("a",), ("b",)]),
        "max_wait": st.sampled_from([10, 60, 600]),
        "expires_in": st.sampled_from([None, None, 15]),
        "min_interval": st.sampled_from([None, None, None, 150]),
        "window": st.sampled_from(["", "", "", window(minutes=range(5, 14))]),
    }
)


@settings(derandomize=True, deadline=None, database=None, max_examples=400, phases=["generate"])
@given(
    st.lists(schedules, min_size=1, max_size=5),
    st.integers(1, 2),
    st.sampled_from([0, 0, 200]),
    st.sampled_from([None, None, Rate(1, 25), Rate(2, 50)]),
    st.integers(0, 400),
)
def test_the_forecast_of_a_deterministic_world_is_what_then_happens(
    entries, slots, paused, rate, asked
):
    # Each hold has a fraction of its own, since nothing orders two runs that end at one moment.
    made = [
        job(f"job{n}", **entry | {"hold": entry["hold"] + 2 ** -(2 * n + 3)})
        for n, entry in enumerate(entries)
    ]
    pauses = [Pause(Scope.LEASE, "a", MIDNIGHT - 1, MIDNIGHT + paused)]
    planned = scenario(*made, length=1200, slots={"a": slots}, pauses=pauses, rates={"b": rate}.get)
    world = Punctual(planned, {"a": slots})
    world.run_until(MIDNIGHT + asked)
    parts, begun = played(world.scenario(), PLENTY), len(world.starts)
    world.run_until(planned.end)

    turns = (turn for part in parts for turn in part.turns if turn.started)
    expected = sorted((t.start, t.call.job.name, t.waiting_since or 0) for t in turns)
    happened = [
        (max(call.hold.started_at, MIDNIGHT + asked), call.job.name, since)
        for position, call in enumerate(world.starts)
        if position >= begun or call.id in parts[0].scenario.work_left
        for since in [call.wait.waiting_since if call.wait and position >= begun else 0]
    ]
    assert expected == sorted(happened)
