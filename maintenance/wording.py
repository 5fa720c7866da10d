"""Durations and names as people read them."""

import shlex
from itertools import pairwise

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
#: "95 min" and "26 h" are quicker to read, and to compare with a limit, than mixed units.
_LARGER_UNIT_FROM = 2
#: Seconds beside minutes are left out where they are less than this share of the whole.
_NEGLIGIBLE = 0.05


def duration(seconds: float) -> str:
    """Like "4 s", "2 min 59 s", "95 min", "2 h 10 min" or "3 d 4 h"."""
    if 0 < seconds < 1:
        return f"{max(seconds, 0.1):.1f} s"
    whole = max(0, round(seconds))
    for (size, unit), (next_size, next_unit) in pairwise(_UNITS):
        if whole >= size * _LARGER_UNIT_FROM or (whole and whole % size == 0):
            rest = whole % size // next_size
            exact_enough = not rest or (next_size == 1 and rest < whole * _NEGLIGIBLE)
            return f"{whole // size} {unit}" + ("" if exact_enough else f" {rest} {next_unit}")
    return f"{whole} s"


def printable(text: object) -> str:
    """With control characters spelled out, so a name cannot forge a line or drive a terminal."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)


def label(name: str) -> str:
    """A printable name, in quotes if it has spaces at either end, which would not show."""
    return printable(name if name == name.strip() else f'"{name}"')


def with_job(task: str, job: str) -> str:
    """Like "sync [tenant-1]", or just the task if the job has no name."""
    return f"{task} [{job}]" if job else task


def shell_word(text: str) -> str:
    """Quoted for the shell, in a form that survives `printable` and a pair of backticks."""
    if text.isprintable() and "`" not in text:
        return shlex.quote(text)
    spelled = (chr(b) if b < 128 and chr(b).isalnum() else f"\\x{b:02x}" for b in text.encode())
    return f"$'{''.join(spelled)}'"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
