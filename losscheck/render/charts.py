"""A chart as inline SVG."""

import io
import re
import textwrap
import warnings

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from losscheck.report import Chart, Series
from losscheck.report.text import one_line

# After Okabe and Ito's palette: distinct to colour-blind readers, on white and on black.
_COLOURS = ("#2b8cce", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")
_GREY, _RED = "#868e96", "#d55e00"
_DASHES = ("--", ":", "-.")
_MAX_LABELS = 30
_LINEAR_UP_TO = 1.0  # on a log axis that must also show negative values
_STYLE = {
    "svg.fonttype": "none",  # text stays text, and the page's CSS colours it
    "text.parse_math": False,
    "font.size": 9,
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}


def to_svg(chart: Chart, key: str) -> str:
    """`key` differs between the charts of one page, and keeps their ids apart."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE | {"svg.hashsalt": key})  # type: ignore[arg-type]
        # The browser supplies missing glyphs, and a chart without data is drawn empty.
        warnings.simplefilter("ignore")
        figure = Figure(figsize=(5.4, 3.2), layout="constrained")
        _plot(figure, chart)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", transparent=True)
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :]
    return re.sub(r'<metadata>.*?</metadata>|(?<=<g) id="\w[^"]*"', "", svg, flags=re.DOTALL)


def _plot(figure: Figure, chart: Chart) -> None:
    axes = figure.subplots()
    labelled = any(isinstance(value, str) for value in chart.x)
    x = np.arange(len(chart.x), dtype=float) if labelled else np.array(chart.x, dtype=float)
    _set_scales(axes, chart, labelled)
    handles = [_draw(axes, x, chart, series) for series in chart.series]
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log" and high / 300 < low:  # too few powers of ten to read by
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    if labelled:
        _label_x(axes, [_short(str(value), 16) for value in chart.x])
    elif not chart.log_x and np.all(x == np.round(x)):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set_xlabel(_short(chart.x_label, 70))
    axes.set_ylabel(textwrap.fill(_short(chart.y_label, 70), 36))
    axes.grid(axis="y", color=_GREY, alpha=0.25, linewidth=0.6)
    names = [_short(series.name, 60) for series in chart.series]
    columns = max(1, 75 // (max(map(len, names), default=0) + 7))  # 75 characters fit across
    figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False)


def _set_scales(axes: Axes, chart: Chart, labelled: bool) -> None:
    if chart.log_x and not labelled and any(float(value) > 0 for value in chart.x):
        axes.set_xscale("log", nonpositive="mask")
    values = [value for series in chart.series for value in series.y if np.isfinite(value)]
    if chart.log_y and min(values, default=0) < 0:
        axes.set_yscale("symlog", linthresh=_LINEAR_UP_TO)
    elif chart.log_y and max(values, default=0) > 0:
        axes.set_yscale("log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: _number(value)))
        axis.set_minor_locator(NullLocator())


def _draw(axes: Axes, x: np.ndarray, chart: Chart, series: Series) -> Artist:
    y = np.array(series.y[: len(x)], dtype=float)
    y[~np.isfinite(y)] = np.nan
    x = x[: len(y)]
    if series.style == "band":
        return axes.fill_between(x, 0, y, color=_GREY, alpha=0.25, linewidth=0)
    place = _place(series, [other for other in chart.series if other.style == series.style])
    if series.style == "limit":
        dashes = _DASHES[place % len(_DASHES)]
        marker = "_" if len(x) == 1 else ""
        return axes.plot(x, y, color=_RED, linestyle=dashes, linewidth=1.1, marker=marker)[0]
    data = [other for other in chart.series if other.style not in ("band", "limit")]
    colour = _COLOURS[_place(series, data) % len(_COLOURS)]
    if series.style == "bars":
        bars = [other for other in chart.series if other.style == "bars"]
        step = np.diff(np.unique(x)).min() if len(set(x)) > 1 else 1.0
        width = 0.8 * step / len(bars)
        shift = (place - (len(bars) - 1) / 2) * width
        return axes.bar(x + shift, y, width, color=colour)  # type: ignore[return-value]
    if series.style == "points":  # the first series is drawn as rings, which others cannot hide
        size, fill = (6, "none") if place == 0 else (3, "full")
        return axes.plot(x, y, "o", color=colour, markersize=size, fillstyle=fill)[0]
    return axes.plot(x, y, "o-" if len(x) <= 12 else "-", color=colour, markersize=3.5)[0]


def _place(series: Series, among: list[Series]) -> int:
    return next(index for index, other in enumerate(among) if other is series)


def _label_x(axes: Axes, labels: list[str]) -> None:
    step = -(-len(labels) // _MAX_LABELS)
    shown = labels[::step]
    crowded = len(shown) * (max(map(len, shown)) + 1) > 64
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(range(0, len(labels), step), shown, **slant)  # type: ignore[arg-type]


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.6g}"


def _short(text: str, limit: int) -> str:
    text = one_line(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"
