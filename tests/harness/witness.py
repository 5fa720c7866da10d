import json
import os
import time


class Witness:
    """An append-only record of what task bodies did. It shares nothing with the code under test."""

    def __init__(self, path):
        self.path = path

    def record(self, event, **fields):
        entry = {"event": event, "pid": os.getpid(), "at": time.time(), **fields}
        # One unbuffered write in append mode: lines of different processes never interleave.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def events(self, event=None, **fields):
        """Return the entries with these values, in the order they happened."""
        if event:
            fields["event"] = event
        *lines, _unfinished = self.path.read_text().split("\n")
        entries = map(json.loads, lines)
        return [entry for entry in entries if fields.items() <= entry.items()]
