"""What a search means, the same in memory and in SQL."""

import re
from collections.abc import Iterable

from django.db.models import Q

#: Each word is one more regular expression for the database to run over every row.
_MOST_WORDS = 10
_LONGEST_WORD = 200


class Search:
    """Every word must occur, in any case. A number matches only whole, unless a `*` is beside it.

    So `tenant-1` does not find tenant-17, and `tenant-1*` does.
    """

    def __init__(self, text: str) -> None:
        self.patterns = [_pattern(word[:_LONGEST_WORD]) for word in text.split()[:_MOST_WORDS]]
        self._compiled = [re.compile(pattern) for pattern in self.patterns]

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def matches(self, texts: Iterable[str]) -> bool:
        text = "\n".join(texts)
        return all(pattern.search(text) for pattern in self._compiled)


def in_any(pattern: str, *columns: str) -> Q:
    return Q(*((f"{column}__iregex", pattern) for column in columns), _connector=Q.OR)


def _pattern(word: str) -> str:
    before = "(?<![0-9])" if word[0].isdigit() else ""
    after = "(?![0-9])" if word[-1].isdigit() else ""
    # The flag is for MariaDB, whose `iregex` follows the columns' case-sensitive collation.
    return f"(?i){before}{re.escape(word.strip('*'))}{after}"
