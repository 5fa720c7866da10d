"""How long a lease stands idle when a wake is held up."""

import time
from itertools import pairwise
from statistics import median

from benchmarks.fairness.systems import ours
from benchmarks.fairness.work import calls, runs_of
from benchmarks.sites import POOL_SIZE, require

_PARKED = 20
_OTHER_SECONDS = 0.05
#: So many other calls keep the pool busy for 3 s.
_BACKLOG = round(3 * POOL_SIZE / _OTHER_SECONDS)


def behind_a_backlog(options):
    with ours.running("serial") as site:
        ours.hold(site, "serial")
        ours.send(site, "serial", calls("parked", _PARKED))
        ours.wait_until_stored(site, _PARKED + 1)
        sent = _top_up(site, 0)
        site.open_gate("held")
        began = time.time()
        while len(runs := runs_of(site, "parked")) < _PARKED and time.time() < began + 20:
            sent = _top_up(site, sent)
            time.sleep(0.2)
    require(len(runs) > 1, "There was no hand-over to time.")
    gap = median(later["began"] - earlier["at"] for earlier, later in pairwise(runs))
    return {
        (f"Of {_PARKED} parked calls behind 3 s of other work, those run in 20 s", ""): len(runs),
        ("A hand-over in that run", " s"): gap,
    }


def _top_up(site, sent):
    if missing := _BACKLOG - sent + len(runs_of(site, "other")):
        ours.send(site, "plain", calls("other", missing, _OTHER_SECONDS))
    return sent + missing


def beside_a_rate_limit(options):
    with ours.running("serial") as site:
        ours.hold(site, "serial")
        # Its arrival spends the minute's token, so Celery holds its wake back.
        ours.send(site, "limited", calls("limited", 1))
        ours.wait_until_stored(site, 2)
        ours.send(site, "serial", calls("rival", 1))
        ours.wait_until_stored(site, 3)
        site.open_gate("held")
        rival = site.wait_for_event("ran", tenant="rival", timeout=120)
        wait = rival["began"] - runs_of(site, "holder")[0]["at"]
    return {('Another task\'s wait behind a parked call with `rate_limit="1/m"`', " s"): wait}
