"""For how long a lease with shared holds was in use. Adding up holds that overlap would not do."""

from collections import defaultdict
from collections.abc import Collection

from maintenance.conf import config
from maintenance.store import database
from maintenance.store.batching import batches
from maintenance.store.reading import CLAIMED_CALLS
from maintenance.store.session import marks

_LEASES_PER_QUERY = 200
#: Taken from the last to end, each shared hold adds what lies before all those that end later.
_SUMS = """
    SELECT lease, shared, SUM(ended - began),
        SUM(CASE WHEN covered_from IS NULL OR covered_from > ended THEN ended - began
            WHEN covered_from > began THEN covered_from - began ELSE 0 END)
    FROM (
        SELECT lease, shared, began, ended, MIN(began) OVER (
            PARTITION BY lease, shared ORDER BY ended DESC
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS covered_from
        FROM (
            SELECT lease, shared,
                CASE WHEN started_at < %s THEN %s ELSE started_at END AS began,
                CASE WHEN ended_at > %s THEN %s ELSE ended_at END AS ended
            FROM (
                SELECT lease, shared, started_at, ended_at FROM maintenance_run
                WHERE lease IN ({leases}) AND ended_at > %s
                UNION ALL
                SELECT q.lease, q.held_shared, c.started_at, c.held_until FROM {claimed_calls}
                WHERE q.lease IN ({leases}) AND c.held_until > %s
            ) holds WHERE started_at < %s
        ) clipped
    ) ordered GROUP BY lease, shared
"""


def busy_seconds(leases: Collection[str], since: float, until: float) -> dict[str, float]:
    """A plain hold counts for its slot's part, and any time with a shared one counts in full."""
    busy = defaultdict[str, float](float)
    since, until = float(since), float(until)
    for some in batches(list(leases), _LEASES_PER_QUERY):
        with database.django_connection().cursor() as cursor:
            sql = _SUMS.format(leases=marks(some), claimed_calls=CLAIMED_CALLS)
            cursor.execute(sql, [since, since, until, until, *some, since, *some, since, until])
            for lease, shared, summed, covered in cursor.fetchall():
                busy[lease] += covered if shared else summed / config().slots_of(lease)
    return dict(busy)
