"""A run's outcome as text."""

from statistics import median

from tests.chaos.workload import LEASE_TTL

_CASES_SHOWN = 5


def report(outcome):
    return "\n".join(_lines(outcome))


def _lines(outcome):
    evidence, verdict = outcome.evidence, outcome.verdict
    yield (
        f"{len(evidence.events['sent']):,} calls sent in {outcome.storm_seconds:.0f} s, "
        f"drained {outcome.drain_seconds:.0f} s later. {len(evidence.runs):,} runs, "
        f"{len(evidence.events['deferred']):,} deferrals, {len(evidence.streaks):,} streaks."
    )
    yield f"\nFaults: {outcome.faults.total():,}"
    yield from _counts((name.replace("_", " "), n) for name, n in outcome.faults.most_common())
    yield f"Workers or beats that exited by themselves: {len(evidence.events['exited'])}"
    yield from (entry["how"] for entry in evidence.events["exited"][:_CASES_SHOWN])
    for group in ("parked", "never parked"):
        fates = [(fate, n) for (kind, fate), n in verdict.fates.most_common() if kind == group]
        yield f"\nCalls, ticks and retries {group}: {sum(n for _, n in fates):,}"
        yield from _counts(fates)
    yield f"Replaced ticks that were delivered again and ran: {verdict.revived_ticks}"
    yield "Watched calls that succeeded: {:,}. On record as such: {:,}".format(*verdict.watched)

    yield f"\nRuns that outlived their hold and overlapped the next: {len(verdict.outlived)}"
    yield from _seconds("overlap", [overlap for overlap, _ in verdict.outlived])
    yield from _seconds("of that, after the fault ended", [able for _, able in verdict.outlived])
    if outcome.child_recoveries:
        yield f"\nFrom a kill to the next holder's start, with lease_ttl={LEASE_TTL}:"
        yield from _seconds("pool process", outcome.child_recoveries)
        yield from _seconds("whole worker", outcome.worker_recoveries)

    yield f"\nViolations: {sum(map(len, verdict.violations.values())):,}"
    for promise, cases in verdict.violations.items():
        yield from _counts([(promise, len(cases))])
        yield from (f"{'':11}{case}" for case in cases[:_CASES_SHOWN])


def _counts(pairs):
    return (f"{count:9,}  {what}" for what, count in pairs)


def _seconds(what, values):
    if values:
        yield f"{'':11}{what}: median {median(values):.3f} s, longest {max(values):.3f} s"
