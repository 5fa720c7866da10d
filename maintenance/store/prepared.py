"""Prepared statements, for a PostgreSQL session that is ours alone.

Parsing and planning are half of what a decision costs the server. The driver's own prepared
statements would not do: they cannot share a round trip.
"""

from collections import Counter
from itertools import count

from .dialects import POSTGRESQL_TIMEOUTS

_MOST_PREPARED = 200
#: A statement is prepared at this use. One that is rare, or made for its values, never gets there.
_PREPARE_AT = 10
_MOST_COUNTED = 2000
_PREPARABLE = ("SELECT", "INSERT", "UPDATE", "DELETE")

SESSION_SETUP = (
    # A plan made while a table was empty has to suit it when it is full.
    "SET enable_seqscan = off",
    "SET jit = off",
    # Once, instead of in every transaction.
    *(f"SET {timeout}" for timeout in POSTGRESQL_TIMEOUTS),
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
        name, (first, *rest) = f"maintenance_{len(self._calls)}", sql.split("%s")
        numbered = "".join(f"${number}{piece}" for number, piece in zip(count(1), rest))
        definitions.append(f"PREPARE {name} AS {first}{numbered}")
        arguments = f"({', '.join(['%s'] * len(rest))})" if rest else ""
        self._calls[sql] = f"EXECUTE {name}{arguments}"
        return self._calls[sql]
