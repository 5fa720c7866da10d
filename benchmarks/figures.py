"""Interleaved rounds, and their medians and ranges as Markdown."""

import sys
from statistics import median

from tabulate import tabulate


def interleaved(names, rounds):
    """Yield each name once a round. The order rotates, so that none always has the same place."""
    for number in range(rounds):
        first = number * max(len(names) // rounds, 1) % len(names)
        yield from names[first:] + names[:first]


def column(rounds, key, scale=1):
    return [figures[key] * scale for figures in rounds]


def ratios(ours, theirs):
    """Compare round with round, so that a machine whose speed drifts does not skew the answer."""
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def spread(values, unit="", digits=0):
    """Return the median, and in brackets the range if there is one."""
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle}{unit}" if low == high else f"{middle}{unit} ({low} to {high})"


def table(headers, rows):
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def caption(rounds):
    return f"Median and range; rounds: {len(rounds)}."


def progress(text):
    print(text, file=sys.stderr, flush=True)
