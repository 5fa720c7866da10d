"""Prepared statements, for a PostgreSQL session that is ours alone.

Parsing and planning are about 40% of what a decision costs the server. The driver's own prepared
statements would not do: they cannot share a round trip.
"""

import re
from collections import Counter
from itertools import count

from .dialects import POSTGRESQL_SETTINGS

_MOST_PREPARED = 200
#: A statement is prepared at its tenth use, so that rare ones do not fill the server's memory.
_PREPARE_AT = 10
_MOST_COUNTED = 2000
_PREPARABLE = ("SELECT", "INSERT", "UPDATE", "DELETE")

# A plan made while a table is empty is still used once it is full. On an empty table, reading every
# row of a join's inner side looks free, so we force one index look-up per outer row. Statements
# with any other kind of join are not prepared.
_KEY_JOIN = re.compile(r"JOIN (\w+) (\w+) ON (\w+\.\w+ = \w+\.\w+)")
_LOOKUP_JOIN = r"JOIN LATERAL (SELECT * FROM \1 \2 WHERE \3 OFFSET 0) \2 ON true"
_OTHER_JOIN = re.compile(r"JOIN (?!LATERAL)|(IN|EXISTS) \(SELECT")

SESSION_SETUP = (
    # For the same reason, a plan must use an index however small the table is.
    "SET enable_seqscan = off",
    # The cost penalty that this puts on unavoidable scans would trigger JIT compilation.
    "SET jit = off",
    # Setting these here saves doing so in every transaction.
    *(f"SET {setting}" for setting in POSTGRESQL_SETTINGS),
)


class Prepared:
    def __init__(self) -> None:
        self._calls: dict[str, str] = {}
        self._uses = Counter[str]()

    def rewritten(self, sql: str, definitions: list[str]) -> str:
        """What to send for `sql`. Whatever is added to `definitions` has to be sent before it."""
        if sql in self._calls:
            return self._calls[sql]
        if len(self._uses) > _MOST_COUNTED:
            self._uses.clear()
        self._uses[sql] += 1
        worthwhile = self._uses[sql] >= _PREPARE_AT and len(self._calls) < _MOST_PREPARED
        if not (worthwhile and sql.startswith(_PREPARABLE)):
            return sql
        stable = _KEY_JOIN.sub(_LOOKUP_JOIN, sql)
        if _OTHER_JOIN.search(stable):
            return sql
        name, (first, *rest) = f"maintenance_{len(self._calls)}", stable.split("%s")
        numbered = "".join(f"${number}{piece}" for number, piece in zip(count(1), rest))
        definitions.append(f"PREPARE {name} AS {first}{numbered}")
        arguments = f"({', '.join(['%s'] * len(rest))})" if rest else ""
        self._calls[sql] = f"EXECUTE {name}{arguments}"
        return self._calls[sql]
