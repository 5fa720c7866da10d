"""The checker. Each check reads the evidence, and adds what it finds to a `Verdict`."""

from collections import Counter, defaultdict

from tests.chaos.checks import calls, exclusion, streaks


class Verdict:
    def __init__(self):
        #: By the promise that was broken: a description of each case.
        self.violations = defaultdict(list)
        #: How many calls met each end.
        self.fates = Counter()
        #: For each run that overlapped after its hold had expired: seconds from then until it
        #: stopped, in all and counting only the time in which its process could act.
        self.outlived = []
        #: Ticks that were replaced, came again from the broker, and were taken for new ones.
        self.revived_ticks = 0
        #: Watched calls that succeeded, and how many of those are on record.
        self.watched = (0, 0)

    def violation(self, promise, case):
        self.violations[promise].append(case)


def check(evidence):
    verdict = Verdict()
    for each in (
        exclusion.slots,
        exclusion.rates,
        exclusion.windows,
        exclusion.fences,
        calls.history,
        calls.watching,
        calls.repeats,
        calls.revivals,
        calls.cursors,
        calls.fates,
        streaks.bounds,
        streaks.waits,
        streaks.announcements,
    ):
        each(evidence, verdict)
    return verdict
