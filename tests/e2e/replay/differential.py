"""Sends each call to a plain task and to a guarded one that has to wait, and compares the two."""

import json
import re
import uuid
from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from unittest import mock

from celery import chord, current_app, group, signature

from tests.e2e.steps import lease_held

TASKS = "tests.e2e.replay.tasks"
PLAIN, GUARDED = "VARIANT_A", "VARIANT_B"
SETTINGS = {"CELERY_ACCEPT_CONTENT": ["json", "pickle", "msgpack"]}
_TOMORROW = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
#: What differs between any two messages: generated ids, the sending process, and times
#: counted from the sending.
_ACCIDENTS = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|T[\d:]{8}\.\d+"
    r"|datetime\(20[\d, ]+|'8\d{7}'|gen\d+@|VARIANT_."
)

OPTIONS = {
    "json": {"args": ["é\x00", Decimal("1.10"), _TOMORROW.date(), b"\xff", {"a": [None]}]},
    "pickle": {"args": [{1, 2}, (3, 4), 1j], "serializer": "pickle"},
    "msgpack": {"args": [b"\xff\x00", "é"], "serializer": "msgpack"},
    "gzip": {"args": ["x" * 5000], "compression": "gzip"},
    "bzip2 pickle": {"args": [{1}], "compression": "bzip2", "serializer": "pickle"},
    "properties": {"user": 7, "MessageGroupId": "g", "app_id": "shop", "type": "job"},
    "own message id": {"message_id": "the sender's"},
    "delivery mode": {"delivery_mode": 1},
    "headers": {"headers": {"text": "é", "nested": {"a": [1, None]}, "zero": 0, "none": None}},
    "headers in a header": {"headers": {"headers": {"sentry-trace": "1"}, "other": 2}},
    "priority": {"priority": 6},
    "expires": {"expires": _TOMORROW},
    "eta": {"eta": _TOMORROW - timedelta(days=2)},
    "countdown": {"countdown": 1.5},
    "limits and names": {"time_limit": 99, "soft_time_limit": 98, "shadow": "s", "argsrepr": "-"},
    "ignore result": {"ignore_result": True},
    "protocol 1": {"args": [1], "headers": {"a": 1}, "user": 7},
    "protocol 1 with times": {"eta": _TOMORROW - timedelta(days=2), "expires": _TOMORROW},
}
CANVASES = {
    "retry": lambda call, other: call(then="retry").set(user=7, priority=3, expires=_TOMORROW),
    "replace": lambda call, other: call(then="replace") | other(step=1),
    "link": lambda call, other: call().set(link=other(step=1)),
    "link_error": lambda call, other: call(then="fail").on_error(other(task="errback", step=1)),
    "chain": lambda call, other: other(step=1) | call() | other(step=2),
    "group": lambda call, other: group(call(), other(step=1)),
    "chord header": lambda call, other: chord([call(), other(step=1)], other(step=2)),
    "chord body": lambda call, other: chord([other(step=1)], call()),
    "stamps": lambda call, other: _stamped(call() | other(step=1)),
}
#: An errback that takes the request is called in place, and is no run.
_RUNS = dict.fromkeys(CANVASES, 2) | {"link_error": 1, "replace": 3, "chain": 3, "chord header": 3}
CASES = [*OPTIONS, *CANVASES]


def _stamped(canvas):
    canvas.stamp(batch="nightly")
    return canvas


def send(task, case, run):
    from tests.e2e.replay.tasks import context

    label = f"{run} {task} {case}"

    def other(task="bystander", **kwargs):
        return signature(task, kwargs={"case": label, **kwargs})

    context["tenant"] = "south"
    amqp = current_app.amqp
    old = mock.patch.object(amqp, "create_task_message", amqp.as_task_v1)
    with old if case.startswith("protocol 1") else nullcontext():
        if case in CANVASES:
            CANVASES[case](lambda **kwargs: other(task, **kwargs), other).apply_async()
        else:
            other(task).apply_async(**OPTIONS[case])
    context["tenant"] = "north"


def _leaves(value, path=""):
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield f"{path} = {value}"


class Comparison:
    def __init__(self, site, cases, obstacle=lease_held):
        self._site, self._run = site, uuid.uuid4().hex
        with obstacle(site):
            for case in cases:
                for task in (PLAIN, GUARDED):
                    site.call(send, task, case, self._run)
            labels = {f"{self._run} {GUARDED} {case}" for case in cases}
            site.wait_until(
                lambda: labels <= {entry["case"] for entry in site.witness.events("ignored")},
                "every guarded call to be deferred",
            )
            assert not labels & {e["case"] for e in site.witness.events("body", step=0)}

    def assert_same(self, case):
        self._site.wait_until(lambda: self._is_over(case), f"{case} to end")
        (plain, _), (guarded, deferrals) = self._seen(PLAIN, case), self._seen(GUARDED, case)
        assert "body" in {signal for signal, _ in plain}
        # The deferral itself is one more `task_prerun`, and a `task_postrun` with IGNORED.
        assert deferrals
        assert all(shown in plain["task_prerun", 0] for shown in deferrals)
        differences = sorted(set(_leaves(plain)) ^ set(_leaves(guarded)))
        assert not differences, "\n".join(differences)

    def _is_over(self, case):
        for task in (PLAIN, GUARDED):
            entries = self._site.witness.events(case=f"{self._run} {task} {case}")
            counts = Counter(entry["event"] for entry in entries)
            if min(counts["after_task_publish"], counts["task_postrun"]) < _RUNS.get(case, 1):
                return False
        return True

    def _seen(self, task, case):
        """What each signal showed of the runs, and what `task_prerun` showed of the deferrals."""
        seen, deferrals, arrivals = {}, [], {}
        for entry in self._site.witness.events(case=f"{self._run} {task} {case}"):
            if entry["event"] == "ignored":
                signal, shown = arrivals[entry["pid"]]
                seen[signal].remove(shown)
                deferrals.append(shown)
                continue
            signal = entry["event"], entry["step"]
            shown = json.loads(_ACCIDENTS.sub("*", json.dumps(entry["seen"])))
            seen.setdefault(signal, []).append(shown)
            if entry["event"] == "task_prerun":
                arrivals[entry["pid"]] = signal, shown
        # A retry can overtake the attempt that sent it.
        in_order = partial(sorted, key=partial(json.dumps, sort_keys=True))
        return {signal: in_order(shown) for signal, shown in seen.items()}, deferrals
