"""A call's progress, in words and as JSON."""

from collections.abc import Iterator
from typing import Any

from maintenance.rules.calls import Call
from maintenance.rules.stages import Running
from maintenance.rules.states import Facts
from maintenance.rules.window import window_from
from maintenance.values import iso, present
from maintenance.wording import duration

_RATE_UNITS = ((1, "s"), (60, "min"), (3600, "h"))


def describe_progress(call: Call, now: float) -> str:
    """Like "40% (400 of 1,000), 12/min, expected to end in 50 min". Empty if nothing is known."""
    parts = []
    if progress := call.progress:
        done, total = _number(progress.done), progress.total
        parts.append(
            f"{done} done" if total is None else f"{progress.percent}% ({done} of {_number(total)})"
        )
        if rate := progress.rate:
            size, unit = next((u for u in _RATE_UNITS if rate * u[0] >= 1), _RATE_UNITS[-1])
            parts.append(f"{_number(rate * size)}/{unit}")
        if (end := progress.expected_end) and end > now:
            parts.append(f"expected to end in {duration(end - now)}")
        elif end:
            parts.append(f"was expected to end {duration(now - end)} ago")
    if isinstance(call.state, Running) and call.state.cancelled:
        parts.append("cancelled: it stops at its next checkpoint")
    elif (window := window_from(call.options.window)) and not window.is_open(now):
        if isinstance(call.state, Running):
            if call.options.stay_in_window:
                parts.append("its window has closed, so it is due to stop")
        elif call.yielded:
            opens_in = duration(window.next_change(now) - now)
            parts.append(f"it resumes from its checkpoint in the next window, in {opens_in}")
    return ", ".join(parts)


def progress_sentences(facts: Facts, now: float) -> Iterator[str]:
    """One for each of the task's calls that has something to tell, running ones first."""
    for calls, doing in ((facts.holds, "running"), (facts.part_done, "parked")):
        for call in calls:
            if text := describe_progress(call, now):
                job = f" of `{call.job.name}`" if call.job.name else ""
                yield f"Call {call.public_id}{job} is {doing}: {text}."


def progress_json(call: Call) -> dict[str, Any] | None:
    if not (progress := call.progress):
        return None
    return present(
        done=progress.done,
        total=progress.total,
        percent=progress.percent,
        per_second=progress.rate,
        expected_end=iso(progress.expected_end),
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
