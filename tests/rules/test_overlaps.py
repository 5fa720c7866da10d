"""Overlaps, against a comparison of every pair."""

from collections import Counter
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from maintenance.rules.overlaps import Span, overlaps

from .test_properties import SEEDED

span = st.builds(
    lambda start, length, job: Span(start, start + length, job),
    *(st.integers(0, 30), st.integers(1, 10), st.sampled_from("abcd")),
)


@SEEDED
@given(st.lists(span, max_size=9))
def test_it_finds_the_time_that_each_two_jobs_shared(spans):
    expected = Counter()
    for one, other in combinations(spans, 2):
        seconds = min(one.ended_at, other.ended_at) - max(one.started_at, other.started_at)
        for pair in {(one.job, other.job), (other.job, one.job)}:
            expected[pair] += max(0, seconds)
    found = {(a, b): x.seconds for a, own in overlaps(spans).items() for b, x in own.items()}
    assert found == +expected


def test_a_crowd_costs_little_and_leaves_nobody_out():
    found = overlaps(Span(number, 5000, str(number)) for number in range(1000))
    assert len(found) == 1000
    assert sum(map(len, found.values())) < 20_000
