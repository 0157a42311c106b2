"""Rendering a chart as inline SVG with seaborn. Text and lines inherit the page's color, which supports dark mode."""

import functools
import io
import itertools
import math
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from bench.reporting.formatting import format_count, format_number
from bench.storage.figures import Chart

FONT_SIZE = 9.5  # The font size of chart text, in points.
_FIGURE_WIDTH = 4.6  # The width of every chart, in inches.
_INCHES_PER_TICK = 0.6
_MAX_X_AXIS_CHARS = 44  # The maximum total character count of the tick labels on a categorical x axis.
_MAX_TICK_LABEL_CHARS = 12

_TEXT_COLOR = "#123456"  # A placeholder color that is replaced with `currentColor` in the SVG.
_RC_PARAMS: Any = {
    **sns.axes_style("whitegrid"),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _TEXT_COLOR),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "grid.alpha": 0.15,
    "font.size": FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "bench",
    "text.parse_math": False,  # Dollar signs in user-supplied names are literal text.
}
_DOTTED_PATTERN = (1, 1.5)
_DASH_PATTERNS: list[tuple[float, ...]] = [(), (4, 2), _DOTTED_PATTERN, (6, 1.5, 1, 1.5), (2, 3)]
_MARKERS = "os^DvPX"
_MARKER_SYMBOLS = "●■▲◆▼✚✖"
_CHART_HEIGHT, _SUMMARY_CHART_HEIGHT = 2.9, 2.2  # The chart heights in a section and in the summary, in inches.
_MAX_CATEGORY_LABEL_WIDTH = 2.1  # The maximum width of a category label on the y axis, in inches.
_EMPTY_SVG_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def create_axes(height: float, left_margin: float) -> Axes:
    """Create a figure and return its axes. `height` and `left_margin` are in inches."""
    # Set the margins explicitly, because a layout engine would render each figure twice.
    figure = Figure(figsize=(_FIGURE_WIDTH, height))
    axes = figure.add_axes(
        (left_margin / _FIGURE_WIDTH, 0.48 / height, 1 - (left_margin + 0.25) / _FIGURE_WIDTH, 1 - 0.56 / height)
    )
    for axis in (axes.xaxis, axes.yaxis):  # Otherwise seaborn lays out ticks that are replaced later.
        axis.set_major_locator(ticker.NullLocator())
    axes.xaxis.set_label_coords(0.5, -0.28 / (height - 0.56))
    return axes


@functools.lru_cache(1024)
def measure_text_width(text: str) -> float:
    """Return the width of `text` in inches, measured in DejaVu Sans, which is wider than other browser fonts.

    That font has no glyphs for East Asian wide characters, so a fixed width is added for each of them.
    """
    width_points, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(), ismath=False)
    wide_char_count = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return (width_points + 0.4 * FONT_SIZE * wide_char_count) / 72


def wrap_label(text: str, max_width: float) -> list[str]:
    """Wrap `text` to at most two lines of `max_width` inches, eliding the middle if it is too long."""
    if measure_text_width(text) <= max_width:
        return [text]
    line_length = int(0.9 * len(text) * max_width / measure_text_width(text))
    lines = textwrap.wrap(text, line_length)
    return lines if len(lines) <= 2 else [lines[0], f"…{text[1 - line_length :]}"]


def set_y_label(axes: Axes, label: str) -> None:
    """Set the y-axis label, and resize the left margin to fit it and the tick labels. Set the ticks first."""
    axis = axes.yaxis
    low, high = sorted(axis.get_view_interval())
    tick_labels = axis.get_major_formatter().format_ticks(
        [tick for tick in axis.get_majorticklocs() if low <= tick <= high]
    )
    label_offset = 0.17 + max(map(measure_text_width, tick_labels), default=0)
    bbox = axes.get_position()
    lines = wrap_label(label, axes.figure.bbox.height / axes.figure.dpi - 0.5)
    left = (label_offset + 0.17 * len(lines) + 0.05) / _FIGURE_WIDTH
    axes.set_position((left, bbox.y0, bbox.x1 - left, bbox.height))
    axes.set_ylabel("\n".join(lines), visible=True)
    axis.set_label_coords(-label_offset / _FIGURE_WIDTH / (bbox.x1 - left), 0.5)


def format_x_label(chart: Chart, axes: Axes) -> str:
    """Return `chart.x_label`, truncated to one line that fits under `axes`."""
    first_line, *extra_lines = wrap_label(chart.x_label, axes.get_position().width * _FIGURE_WIDTH + 0.5)
    return f"{first_line}…" if extra_lines else first_line


def draw_value_labels(axes: Axes, chart: Chart, rows: pd.DataFrame) -> None:
    """Draw each row's text above its dot, or after its bar and interval, and extend the x limits to fit."""
    low, high = axes.get_xlim()
    text_width = max(map(measure_text_width, rows["text"])) + 0.1
    padding = (high - low) * text_width / (axes.get_position().width * _FIGURE_WIDTH - text_width)
    for row in rows.itertuples():
        if chart.kind == "bars":
            bar_end = row.x if pd.isna(row.high) else row.high
            axes.annotate(row.text, (bar_end, row.y_coord), (3, 0), textcoords="offset points", va="center")
        else:
            axes.annotate(row.text, (row.x, row.y_coord), (0, 5), textcoords="offset points", ha="center")
    if chart.kind == "bars":
        axes.set_xlim(low, high + padding)
    else:
        axes.set_xlim(low - padding / 3, high + padding / 3)
    if "x" in chart.percent:
        axes.set_xticks([tick for tick in axes.get_xticks() if max(low, 0) <= tick <= min(high, 1)])


def set_categorical_ticks(axes: Axes, names: list[str]) -> None:
    """Label the x ticks with `names`, using a stride large enough that the labels do not overlap."""
    labels = [name if len(name) <= _MAX_TICK_LABEL_CHARS else f"{name[: _MAX_TICK_LABEL_CHARS - 1]}…" for name in names]
    stride = math.ceil(len(labels) * (max(map(len, labels)) + 1) / _MAX_X_AXIS_CHARS)
    axes.set_xticks(range(0, len(labels), stride), labels[::stride])
    axes.set_xlim(-0.5, len(labels) - 0.5)


def configure_axis(axes: Axes, axis_name: str, chart: Chart) -> None:
    """Set the scale, tick locator and tick formatter of the axis `axis_name`, which is "x" or "y"."""
    axis = getattr(axes, f"{axis_name}axis")
    if axis_name in chart.log:
        axes.set(**{f"{axis_name}scale": "log"})
        low, high = axis.get_view_interval()
        log_locator = ticker.LogLocator(subs=(1,) if high > 60 * low else (1, 2, 5), numticks=7)
        axis.set_major_locator(log_locator if high > 5 * low else ticker.MaxNLocator(4))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        max_bins = min(int(axes.get_position().width * _FIGURE_WIDTH / _INCHES_PER_TICK), 6) if axis_name == "x" else 5
        axis.set_major_locator(ticker.MaxNLocator(max_bins, steps=[1, 2, 2.5, 5, 10]))
    use_si_prefix = max(axis.get_view_interval()) >= 1e4
    axis.set_major_formatter(lambda value, _: _format_tick(value, axis_name in chart.percent, use_si_prefix))


def _format_tick(value: float, as_percent: bool, use_si_prefix: bool) -> str:
    if as_percent:
        return f"{100 * value:.4g}%"
    if value < 1e3 or not use_si_prefix:
        return f"{value:.4g}"
    return re.sub(r"\.0+(?=\D)|(?<=\.\d)0(?=\D)", "", format_count(value))  # Strip trailing zeros.


class Palette:
    """Maps each name to a colorblind-safe color that is the same in every chart of a page."""

    def __init__(self, names: Iterable[str]) -> None:
        colors = sns.color_palette("colorblind").as_hex()
        # The least distinguishable colors are assigned last.
        mlp_color, cnn_color, *other_colors = (colors[index] for index in (0, 1, 2, 3, 4, 9, 7, 5, 6, 8))
        self._color_cycle = itertools.cycle(other_colors)
        self._colors = {"mlp": mlp_color, "cnn": cnn_color}
        for name in names:
            self[name]

    def __getitem__(self, name: str) -> str:
        if name not in self._colors:
            self._colors[name] = next(self._color_cycle)
        return self._colors[name]


@dataclass(frozen=True)
class SeriesStyle:
    label: str
    color: str
    dashes: tuple[float, ...]
    marker: str
    symbol: str  # The marker as a Unicode character, for the legend.


@dataclass(frozen=True)
class RenderedChart:
    svg: str
    legend: list[SeriesStyle]  # The legend entries, which the page template renders as HTML.
    alt: str  # The chart's alternative text for screen readers.


SeriesStyles = dict[str, SeriesStyle]


def render_chart(chart: Chart, palette: Palette, in_summary: bool = False) -> RenderedChart:
    """Render `chart` as SVG. With `in_summary`, use a smaller height so that the summary fits the viewport."""
    points = pd.DataFrame(map(vars, chart.points)).astype({"low": float, "high": float})
    styles = _assign_series_styles(chart, palette)
    svg_buffer = io.StringIO()
    # Matplotlib warns about missing glyphs, but the browser renders the text with its own fonts.
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings(action="ignore"):
        if _is_categorical_chart(chart):
            axes = _plot_categorical_chart(chart, points, styles)
        else:
            axes = _plot_numeric_chart(chart, points, styles, _SUMMARY_CHART_HEIGHT if in_summary else _CHART_HEIGHT)
        axes.set_xlabel(format_x_label(chart, axes), visible=True)  # seaborn hides the label of an axis without ticks.
        axes.figure.savefig(svg_buffer, format="svg", transparent=True, metadata=_EMPTY_SVG_METADATA)  # type: ignore[union-attr]
    return RenderedChart(
        _to_inline_svg(svg_buffer.getvalue()), _build_legend(chart, styles), _format_alt_text(chart, points)
    )


def _is_categorical_chart(chart: Chart) -> bool:
    return chart.kind in ("bars", "dots")


def _assign_series_styles(chart: Chart, palette: Palette) -> SeriesStyles:
    """Return a style for each series. Series with the same color get different dash patterns or markers."""
    styles: SeriesStyles = {}
    for point in chart.points:
        if point.series in styles:
            continue
        color = palette[point.colour]
        variant_index = sum(style.color == color for style in styles.values())
        has_symbol = variant_index > 0 and chart.kind in ("dots", "scatter")
        dashes = (
            _DOTTED_PATTERN if point.series in chart.scattered else _DASH_PATTERNS[variant_index % len(_DASH_PATTERNS)]
        )
        styles[point.series] = SeriesStyle(
            label=point.series,
            color=color,
            dashes=dashes if chart.kind == "lines" else (),
            marker=_MARKERS[variant_index % len(_MARKERS)],
            symbol=f" {_MARKER_SYMBOLS[variant_index % len(_MARKER_SYMBOLS)]}" if has_symbol else "",
        )
    return styles


def _build_legend(chart: Chart, styles: SeriesStyles) -> list[SeriesStyle]:
    """Return the legend entries, or an empty list if the y axis or the title already names every series."""
    named_on_axis = _is_categorical_chart(chart) and all(point.series in str(point.y) for point in chart.points)
    named_in_title = len(styles) == 1 and chart.points[0].series in chart.title
    return [] if named_on_axis or named_in_title else list(styles.values())


def _to_inline_svg(document: str) -> str:
    """Convert an SVG document to an element that scales with the page, without styles or ids that could collide."""
    svg = document[document.index("<svg") :].replace(_TEXT_COLOR, "currentColor")
    svg = re.sub(r"<svg[^>]*?(viewBox=\"[^\"]*\")[^>]*>", r"<svg \1>", svg, count=1)
    return re.sub(r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"", "", svg, flags=re.DOTALL)


def _plot_categorical_chart(chart: Chart, points: pd.DataFrame, styles: SeriesStyles) -> Axes:
    categories = list(points["y"].unique())
    labels = ["\n".join(wrap_label(category, _MAX_CATEGORY_LABEL_WIDTH)) for category in categories]
    index_in_category = points.groupby("y").cumcount()
    category_sizes = points.groupby("y")["y"].transform("size")
    offset = (index_in_category - (category_sizes - 1) / 2) * 0.8 / category_sizes.max()
    rows = points.assign(y_coord=points["y"].map(categories.index) + offset)
    label_lines = "\n".join(labels).splitlines()
    is_dense = len(label_lines) == len(categories) and (len(categories) > 8 or chart.kind == "bars")
    row_height = (0.24 if is_dense else 0.36) + 0.07 * (category_sizes.max() - 1)
    if chart.kind == "dots" and points["text"].any() and len(categories) <= 4:
        row_height = 0.44
    axes = create_axes(0.6 + row_height * len(categories), 0.2 + max(map(measure_text_width, label_lines), default=0))
    colors = {series: style.color for series, style in styles.items()}
    for row in rows.dropna(subset="band").drop_duplicates("y").itertuples():
        category_index = categories.index(row.y)
        color = colors[row.series] if category_sizes.max() == 1 else _TEXT_COLOR
        axes.fill_between(row.band, category_index - 0.46, category_index + 0.46, color=color, alpha=0.2, linewidth=0)
    if chart.kind == "bars":
        sns.barplot(
            rows, x="x", y="y_coord", hue="series", palette=colors, orient="y", native_scale=True, dodge=False,
            errorbar=None, saturation=1, linewidth=0, legend=False, ax=axes,
        )  # fmt: skip
    else:
        _plot_scatter(axes, rows.assign(y=rows["y_coord"]), styles, 45)
    axes.hlines(rows["y_coord"], rows["low"], rows["high"], color=_TEXT_COLOR, linewidth=1.2)
    axes.set_yticks(range(len(categories)), labels)
    axes.set_ylabel("")
    axes.set_ylim(len(categories) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")
    configure_axis(axes, "x", chart)
    if points["text"].any():
        draw_value_labels(axes, chart, rows)
    return axes


def _plot_numeric_chart(chart: Chart, points: pd.DataFrame, styles: SeriesStyles, height: float) -> Axes:
    axes = create_axes(height, 0.8)
    if chart.ticks:  # Offset the series horizontally so that their intervals do not overlap.
        series_offset = points["series"].map(list(styles).index) - (len(styles) - 1) / 2
        points = points.assign(x=points["x"] + 0.3 * series_offset / len(styles))
    if chart.kind == "lines":
        for series, line in points.groupby("series", sort=False):
            style = styles[series]
            if series in chart.scattered:
                _plot_scatter(axes, line, styles, 12)
                continue
            sns.lineplot(
                x=line["x"].to_numpy(), y=line["y"].to_numpy(), color=style.color,
                marker="o" if len(line) <= 12 else None, markersize=4, markeredgewidth=0, estimator=None, ax=axes,
                linestyle=(0, style.dashes) if style.dashes else "-",
            )  # fmt: skip
    else:
        _plot_scatter(axes, points, styles, 45 if len(points) < 50 else 9)
        front = points[points["front"]].sort_values("x")
        axes.step(front["x"], front["y"], where="post", color=_TEXT_COLOR, alpha=0.45, linewidth=1, zorder=0)
    intervals = points.dropna(subset="low")
    colors = [styles[series].color for series in intervals["series"]]
    axes.vlines(intervals["x"], intervals["low"], intervals["high"], colors=colors, linewidth=1, alpha=0.7)
    if chart.diagonal:
        endpoints = [points[["x", "y"]].min(axis=None), points[["x", "y"]].max(axis=None)]
        axes.plot(endpoints, endpoints, color=_TEXT_COLOR, alpha=0.4, linewidth=1, zorder=0)
    if chart.y_limits:
        axes.set_ylim(chart.y_limits)
    configure_axis(axes, "x", chart)
    configure_axis(axes, "y", chart)
    set_y_label(axes, chart.y_label)
    if chart.ticks:
        set_categorical_ticks(axes, chart.ticks)
    elif "x" not in chart.log and (points["x"] % 1 == 0).all():
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
    return axes


def _plot_scatter(axes: Axes, points: pd.DataFrame, styles: SeriesStyles, marker_size: int) -> None:
    colors = {series: style.color for series, style in styles.items()}
    markers = {series: style.marker for series, style in styles.items()}
    sns.scatterplot(
        points, x="x", y="y", hue="series", style="series", palette=colors, markers=markers, s=marker_size,
        linewidth=0, legend=False, zorder=3, ax=axes,
    )  # fmt: skip


def _format_alt_text(chart: Chart, points: pd.DataFrame) -> str:
    def format_coordinate(row: Any, axis: str) -> str:
        if axis == "x" and chart.ticks:
            return chart.ticks[int(row.x)]
        return f"{getattr(row, axis):.1%}" if axis in chart.percent else format_number(getattr(row, axis))

    if _is_categorical_chart(chart):
        descriptions = [f"{row.y} ({row.series}) {format_coordinate(row, 'x')}" for row in points.head(12).itertuples()]
    else:
        last_points = points.drop_duplicates("series", keep="last").head(12).itertuples()
        descriptions = [
            f"{row.series} has {format_coordinate(row, 'y')} at {format_coordinate(row, 'x')}" for row in last_points
        ]
    axis_labels = " against ".join(filter(None, [chart.y_label, chart.x_label]))
    return f"{chart.title}; {axis_labels}: {'; '.join(descriptions)}."
