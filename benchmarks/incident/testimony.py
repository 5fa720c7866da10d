"""Turns the witness's entries into the table's columns, by one method for every contender."""

from itertools import pairwise
from statistics import median

from benchmarks.incident.scenario import OVER
from benchmarks.sites import POOL_SIZE, require


def summarize(entries):
    entries = sorted(entries, key=lambda entry: entry["at"])
    began, over = _times(entries, "due")[0], _times(entries, OVER)[0]
    during = [entry for entry in entries if began <= entry["at"] <= over]
    holds = _holds(during, over)
    return {
        "backups_due": len(_times(during, "due", task="backup")),
        "backups_run": len(_times(during, "start", task="backup")),
        "long_jobs_finished": len(_times(during, "end", finished=True))
        - len(_times(during, "end", task="backup")),
        "longest_wait": _longest_wait(during, over),
        "blocked": _blocked_seconds(during, over) / (POOL_SIZE * (over - began)),
        "backlog": sum(at > over for at in _times(entries, "start")),
        "hand_off": median(start - end for (_, end), (start, _) in pairwise(holds)),
    }


def _times(entries, event, **fields):
    return [entry["at"] for entry in entries if {"event": event, **fields}.items() <= entry.items()]


def _holds(entries, over):
    """Return the start and end of each stay in a body, having checked that none overlap."""
    edges = [entry for entry in entries if entry["event"] in ("start", "end")]
    starts, ends = edges[::2], edges[1::2]
    require(all(entry["event"] == "start" for entry in starts), "Two runs overlapped.")
    require(all(entry["event"] == "end" for entry in ends), "Two runs overlapped.")
    return list(zip(_times(starts, "start"), [*_times(ends, "end"), over], strict=False))


def _longest_wait(entries, over):
    """From a backup falling due until any backup starts, whichever tick that one came from."""
    starts = [*_times(entries, "start", task="backup"), over]
    dues = _times(entries, "due", task="backup")
    return max(min(start for start in starts if start >= due) - due for due in dues)


def _blocked_seconds(entries, over):
    """The time that pool processes spent on a task but outside its body."""
    total, since = 0, {}
    for entry in entries:
        event, pid = entry["event"], entry["pid"]
        if event == "slot-taken" or (pid in since and event == "end"):
            since[pid] = entry["at"]
        elif pid in since and event == "start":
            total += entry["at"] - since[pid]
            since[pid] = None
        elif pid in since and event == "slot-freed":
            total += entry["at"] - since.pop(pid)
    return total + sum(over - at for at in since.values() if at is not None)
