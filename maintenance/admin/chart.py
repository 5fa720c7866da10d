"""Lays a timeline out as bars. Positions are percentages, so the picture fits any width."""

from collections.abc import Iterator
from datetime import UTC
from heapq import nlargest
from math import gcd, inf
from typing import NamedTuple

from django.utils import timezone
from django.utils.html import format_html_join

from maintenance.rules.records import Pause
from maintenance.status.timeline import OTHERS, Future, Held, Row, Timeline, Waited, busy_quarters
from maintenance.times import exact_time
from maintenance.values import utc
from maintenance.wording import duration, plural, printable


class Period(NamedTuple):
    title: str
    seconds: int
    tick_seconds: int
    tick_format: str


PERIODS = {
    "minutes": Period("5 minutes", 300, 60, "%H:%M"),
    "hour": Period("Hour", 3600, 600, "%H:%M"),
    "day": Period("Day", 86400, 3 * 3600, "%H:%M"),
    "week": Period("Week", 7 * 86400, 86400, "%a %d"),
    "month": Period("Month", 30 * 86400, 5 * 86400, "%d %b"),
}
#: As shares of the picture's width.
_NARROWEST_BAR = 0.0015
_NARROWEST_CAPTIONED = 0.2
_TICK_MARGIN = 0.03
_NOW_MARGIN = 0.08
#: Every time zone's offset is a multiple of this.
_ZONE_STEP = 900
_MOST_LISTED = 5


class Bar(NamedTuple):
    kind: str  # its CSS classes
    x: str
    width: str
    title: str


class Mark(NamedTuple):
    x: str
    text: str


class DrawnRow(NamedTuple):
    row: Row
    colour: str
    waits: str  # SVG
    holds: str
    expected_waits: str
    expected_holds: str
    longest_expected: Waited | None
    caption: Mark | None
    exact: list[str]  # of its main bars, for those who cannot hover


class Horizon(NamedTuple):
    """The part of the picture that lies after the present."""

    x: str
    unplayed_x: str | None  # where the forecast stops short, if it does
    notes: list[str]


class Chart(NamedTuple):
    rows: list[DrawnRow]
    pauses: str  # SVG
    exact_pauses: list[str]
    ticks: list[Mark]
    zone: str
    unnamed: int
    runs: int
    utilisation: str
    horizon: Horizon | None


def draw(timeline: Timeline, period: Period, slots: int) -> Chart:
    future = timeline.future
    scale = _Scale(timeline.start, future.end if future else timeline.end)
    ahead = scale._replace(earliest=timeline.end)
    # By name, so that a task keeps its colour when the order of the rows changes.
    colours = sorted(row.task for row in timeline.rows if row.task != OTHERS)
    rows = [
        DrawnRow(
            row,
            "others" if row.task == OTHERS else str(colours.index(row.task)),
            _svg(_wait_bars(scale, row)),
            _svg(_hold_bar(scale, row.task or "others", held) for held in row.holds),
            _svg(_expected_wait_bars(ahead, row)),
            _svg(_expected_hold_bar(ahead, row.task or "others", x) for x in row.expected_holds),
            max(row.expected_waits, key=lambda wait: wait.longest / wait.limit, default=None),
            _caption(scale, row.waits),
            _exact_times(scale, row),
        )
        for row in timeline.rows
    ]
    busy = timeline.busy or sum(row.held for row in timeline.rows) / slots
    return Chart(
        rows,
        _svg(_pause_bar(scale, pause) for pause in timeline.pauses),
        [_pause_bar(scale, pause).title for pause in timeline.pauses[:_MOST_LISTED]],
        list(_ticks(scale, period, timeline.end)),
        timezone.get_current_timezone_name(),
        timeline.unnamed,
        sum(row.runs for row in timeline.rows),
        f"{busy / max(timeline.on_record, 1e-6):.0%}",
        future and _horizon(scale, future, timeline.end),
    )


class _Scale(NamedTuple):
    start: float
    end: float
    earliest: float = -inf  # bars are cut off before this

    def share(self, moment: float) -> float:
        return min(1, max(0, (moment - self.start) / (self.end - self.start)))

    def bar(self, kind: str, start: float, end: float, title: str) -> Bar:
        left = min(self.share(max(start, self.earliest)), 1 - _NARROWEST_BAR)
        width = max(self.share(end) - left, _NARROWEST_BAR)
        return Bar(kind, f"{left:.3%}", f"{width:.3%}", title)


def _svg(bars: Iterator[Bar]) -> str:
    """Built here, because the template takes several times as long over thousands of bars."""
    rect = '<rect class="{}" x="{}" width="{}" height="100%"><title>{}</title></rect>'
    return format_html_join("", rect, bars)


def _hold_bar(scale: _Scale, task: str, held: Held) -> Bar:
    parts = [f"{printable(task)} held it for {duration(held.seconds)}"]
    if held.runs > 1:
        parts.append(f"in {plural(held.runs, 'run')}")
    parts.append(f"from {exact_time(held.start)}")
    if held.failures:
        parts.append(f"({held.failures:,} failed or lost)")
    if held.ongoing:
        parts.append("and still does")
    kind = f"held busy-{busy_quarters(held)}{' failed' if held.failures else ''}"
    return scale.bar(kind, held.start, held.end, " ".join(parts))


def _wait_bars(scale: _Scale, row: Row) -> Iterator[Bar]:
    for streak in row.streaks:
        title = f"A streak of {duration(streak.end - streak.start)} from {exact_time(streak.start)}"
        kind = "streak too-long" if streak.too_long else "streak"
        yield scale.bar(kind, streak.start, streak.end, title)
    for wait in row.waits:
        title = _wait_title(wait)
        yield scale.bar("waited", wait.start, wait.end, title)
        if wait.too_long:
            yield scale.bar("waited too-long", wait.start + wait.limit, wait.end, title)


def _wait_title(wait: Waited) -> str:
    return f"{_describe(wait)} (limit {duration(wait.limit)}) from {exact_time(wait.start)}"


def _expected_hold_bar(scale: _Scale, task: str, held: Held) -> Bar:
    runs = f" in {plural(held.runs, 'run')}" if held.runs > 1 else ""
    title = f"{printable(task)} is expected to hold it for {duration(held.seconds)}{runs}"
    kind = f"expected busy-{busy_quarters(held)}"
    return scale.bar(kind, held.start, held.end, f"{title} from {exact_time(held.start)}")


def _expected_wait_bars(scale: _Scale, row: Row) -> Iterator[Bar]:
    for wait in row.expected_waits:
        title = _expected_wait_title(wait)
        yield scale.bar("waited", wait.start, wait.end, title)
        # Counted back from its end, since time paused or outside a window is not in `longest`.
        if wait.too_long and (passed_at := wait.end - wait.longest + wait.limit) < scale.end:
            yield scale.bar("waited too-long", passed_at, wait.end, title)


def _expected_wait_title(wait: Waited) -> str:
    length = f"{'at least ' * wait.ongoing}{duration(wait.longest)} (limit {duration(wait.limit)})"
    return f"Expected to wait {length} from {exact_time(wait.start)}"


def _horizon(scale: _Scale, future: Future, now: float) -> Horizon:
    notes = [printable(f"Waits may be longer than expected: {future.doubt}.")] * bool(future.doubt)
    if future.until >= future.end:
        return Horizon(f"{scale.share(now):.3%}", None, notes)
    notes.append(
        f"This page's forecast covers only the next {duration(future.until - now)}. "
        "`maintenance forecast` goes further."
    )
    return Horizon(f"{scale.share(now):.3%}", f"{scale.share(future.until):.3%}", notes)


def _exact_times(scale: _Scale, row: Row) -> list[str]:
    waits = nlargest(_MOST_LISTED, row.waits, key=lambda wait: wait.longest)
    holds = nlargest(_MOST_LISTED, row.holds, key=lambda held: held.seconds)
    titles = (_hold_bar(scale, row.task or "others", held).title for held in holds)
    expected = nlargest(_MOST_LISTED, row.expected_waits, key=lambda wait: wait.longest)
    return [*map(_wait_title, waits), *titles, *map(_expected_wait_title, expected)]


def _pause_bar(scale: _Scale, pause: Pause) -> Bar:
    title = f"Paused by {pause.actor} from {exact_time(pause.starts_at)}: {pause.reason}"
    return scale.bar("paused", pause.starts_at, pause.ends_at, printable(title))


def _caption(scale: _Scale, waits: list[Waited]) -> Mark | None:
    """A caption for the worst wait that is past its limit, if its bar has room for them."""
    worst = max((w for w in waits if w.too_long), key=lambda wait: wait.longest, default=None)
    if worst is None:
        return None
    left, right = scale.share(worst.start + worst.limit), scale.share(worst.end)
    if right - left < _NARROWEST_CAPTIONED:
        return None
    return Mark(f"{(left + right) / 2:.3%}", _describe(worst))


def _describe(wait: Waited) -> str:
    several = wait.end - wait.start > wait.longest + 1
    verb = "Waits of up to" if several else "Waiting for" if wait.ongoing else "Waited"
    return f"{verb} {duration(wait.longest)}"


def _ticks(scale: _Scale, period: Period, now: float) -> Iterator[Mark]:
    """The axis labels, at round times of the wall clock."""
    zone, step = timezone.get_current_timezone(), gcd(period.tick_seconds, _ZONE_STEP)
    offset = utc(scale.start).astimezone(zone).utcoffset()
    # Steps of real time, since the wall clock skips or repeats an hour when it changes.
    for moment in range(int(scale.start // step * step), int(scale.end), step):
        local, share = utc(moment).astimezone(zone), scale.share(moment)
        is_round = local.replace(tzinfo=UTC).timestamp() % period.tick_seconds == 0
        clear_of_now = abs(share - scale.share(now)) > _NOW_MARGIN or now == scale.end
        if is_round and clear_of_now and _TICK_MARGIN < share < 1 - _TICK_MARGIN:
            changed, offset = local.utcoffset() != offset, local.utcoffset()
            yield Mark(f"{share:.3%}", local.strftime(period.tick_format + " %Z" * changed))
