"""One picture of the incident and the throughput: a bar for the median, a line for the range."""

from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import incident, throughput
from benchmarks.contenders import OURS
from benchmarks.figures import column

_OUR_COLOUR, _PEER_COLOUR, _INK = "#0c6b58", "#aab3bc", "#24292f"
_STYLE = {
    "font.size": 10,
    "text.color": _INK,
    "svg.hashsalt": OURS,  # the same figures give the same file
    **{f"axes.spines.{side}": False for side in ("top", "right", "bottom")},
}


def draw(path, incident_figures, throughput_figures):
    replays, backups = incident_figures["rounds"], incident_figures["backups"]
    drains = {
        name: rounds
        for name, rounds in throughput_figures["rounds"].items()
        if not name.startswith(("unguarded", "watched", "unscheduled"))
    }
    with rc_context(_STYLE):
        figure = Figure(
            figsize=(11, 1.6 + 0.3 * (len(replays) + len(drains))), layout="constrained"
        )
        panels = figure.subplot_mosaic(
            [["run", "wait", "blocked"], ["speed"] * 3], height_ratios=[len(replays), len(drains)]
        )
        for panel, title, key, scale, pattern in [
            ("run", f"Backups run, of {backups}\nmore is better", "backups_run", 1, "{:.0f}"),
            ("wait", "Backup's longest wait\nless is better", "longest_wait", 1, "{:.1f} s"),
            ("blocked", "Worker time blocked\nless is better", "blocked", 100, "{:.1f}%"),
        ]:
            _bars(panels[panel], title, _series(incident, replays, key, scale), pattern)
            panels[panel].tick_params(labelleft=panel == "run")
        speeds = _series(throughput, drains, "per_second", 1)
        _bars(panels["speed"], "\nEmpty tasks a second\nmore is better", speeds, "{:,.0f}")
        figure.savefig(path, facecolor="white", metadata={"Date": None})


def _series(part, rounds, key, scale):
    drawn = (name for name in rounds if name in part.CONTENDERS)  # not another checkout
    return {part.CONTENDERS[name].label: column(rounds[name], key, scale) for name in drawn}


def _bars(axes, title, series, pattern):
    for label, values in series.items():
        axes.barh(label, median(values), color=_OUR_COLOUR if OURS in label else _PEER_COLOUR)
        axes.hlines(label, min(values), max(values), color=_INK, linewidth=1)
        axes.annotate(
            pattern.format(median(values)),
            (max(values), label),
            xytext=(4, 0),
            textcoords="offset points",
            verticalalignment="center",
        )
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.25 * max(map(max, series.values())) or 1))
    axes.tick_params(left=False)
    axes.invert_yaxis()
