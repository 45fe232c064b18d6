"""Charts as small SVG files that read on a light page and on a dark one.

A chart is plain data. Its file carries a digest of that data, so that telling whether it is current needs no drawing.
"""

import hashlib
import io
import math
import re
from dataclasses import dataclass

from benches.report.markdown import number, times

_STYLE = 2  # raise it when the drawing changes, so that every chart is drawn again
_INK, _PEER = "#737d88", "#8b949e"
_COLOURS = ("#2f81f7", "#db6d28", "#2da44e", "#a371f7")
_WIDTH, _BAR, _LINES = 8.2, 0.27, 2.7  # inches: of a chart, and the height of a bar and of a row of line panels


@dataclass(frozen=True)
class Bars:
    """Ratios on a logarithmic axis. A win reaches right from 1, and a loss left."""

    title: str
    bars: list[tuple[str, float, float, float]]  # label, ratio, and the least and greatest of a single round


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    ours: dict[str, list[tuple[float, float]]]
    peers: dict[str, list[tuple[float, float]]]
    logarithmic: bool = True


@dataclass(frozen=True)
class Chart:
    name: str  # of its file
    description: str  # for those who cannot see it
    panels: list[Bars] | list[Lines]

    @property
    def digest(self):
        rounded = re.sub(r"\d+\.\d{7,}", lambda match: f"{float(match[0]):.6g}", repr((_STYLE, self)))
        return hashlib.sha256(rounded.encode()).hexdigest()[:16]

    def svg(self):
        import matplotlib

        style = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9.5, "axes.titlesize": 10}
        style |= dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK)
        style |= {"font.sans-serif": ["DejaVu Sans", "Verdana"], "axes.titlelocation": "left", "legend.frameon": False}
        style |= {"axes.spines.top": False, "axes.spines.right": False, "grid.color": _INK, "grid.alpha": 0.25}
        style |= {"figure.constrained_layout.w_pad": 0.12}  # room for a reader whose font is wider
        with matplotlib.rc_context(style):
            figure = (_bar_figure if isinstance(self.panels[0], Bars) else _line_figure)(self.panels)
            metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata=metadata)
        drawing = text.getvalue()
        drawing = re.sub(r"(\.\d\d)\d+(?=[^<>]*>)", r"\1", re.sub(r"\s+", " ", drawing[drawing.index("<svg") :]))
        return f"<!-- data {self.digest} -->\n{drawing.replace('> <', '><').strip()}\n"


def _bar_figure(panels):
    from matplotlib.figure import Figure

    heights = [len(panel.bars) + 0.4 for panel in panels]
    figure = Figure((_WIDTH, _BAR * sum(heights) + 0.4 * len(panels) + 0.4), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)
    for axes, panel in zip(grid.flat, panels, strict=True):
        labels, ratios, lows, highs = zip(*panel.bars, strict=True)
        places = range(len(labels))
        axes.barh(places, [ratio - 1 for ratio in ratios], 0.62, left=1, color=_COLOURS[0])
        axes.hlines(places, lows, highs, color=_COLOURS[1], linewidth=1.2)
        for place, ratio, high in zip(places, ratios, highs, strict=True):
            axes.annotate(times(ratio), (max(high, 1), place), (4, 0), textcoords="offset points", va="center")
        axes.axvline(1, color=_INK, linewidth=0.8)
        axes.set(title=panel.title, xscale="log", yticks=places, yticklabels=labels, ylim=(len(labels) - 0.4, -0.6))
        axes.spines.left.set_visible(False)
        axes.tick_params(left=False)
        axes.minorticks_off()
    low, high = (pick(1, *(bar[end] for panel in panels for bar in panel.bars)) for pick, end in ((min, 2), (max, 3)))
    margin = max(high / low, 2) ** 0.12
    ticks = _ticks(low / margin, high * margin)
    axes.set(xticks=ticks, xticklabels=[f"{tick:g}x" for tick in ticks], xlim=(low / margin**0.2, high * margin))
    axes.set_xlabel("times as fast; lines span the single rounds")
    return figure


def _line_figure(panels):
    from matplotlib.figure import Figure

    rows = math.ceil(len(panels) / 3)
    columns = math.ceil(len(panels) / rows)
    figure = Figure((_WIDTH, _LINES * rows + 0.3), layout="constrained")
    colours = dict(zip(dict.fromkeys(name for panel in panels for name in panel.ours), _COLOURS, strict=False))
    legend = {}
    for index, panel in enumerate(panels):
        axes, series = figure.add_subplot(rows, columns, index + 1), panel.ours | panel.peers
        for name, points in series.items():
            style = {"color": colours.get(name, _PEER), "linestyle": "-" if name in panel.ours else "--"}
            marker = "o" if len(points) < 16 else ""
            (legend[name],) = axes.plot(*zip(*points, strict=True), marker=marker, markersize=3.5, **style)
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        if panel.logarithmic:
            xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
            axes.set(xscale="log", yscale="log")
            ticks = _ticks(min(ys) / 1.3, max(ys) * 1.3)
            axes.set_yticks(ticks, [f"{tick:,.10g}" for tick in ticks])
            axes.set_xticks(sorted(set(xs)), [number(x) if x % 1 else f"{x:,.0f}" for x in sorted(set(xs))])
            axes.minorticks_off()
        axes.grid(axis="y")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    return figure


def _ticks(low, high):
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 6 else (1, 2, 5) if high / low < 500 else (1,)
    return [tick for power in range(-2, 9) for step in steps if low <= (tick := step * 10**power) <= high]
