"""The report's pictures, as SVG in data URLs. Users' names stay out: legends are in the page."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from streamnb.evaluation.ranking import Histogram, Threshold
from streamnb.evaluation.scores import FLOOR, Curve
from streamnb.jit import Floats
from streamnb.model.densities.time import DAYS

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#56b4e9", "#d55e00", "#332288", "#999933"),
)
GREY, LIGHT_GREY = "#59636e", "#afb8c1"
_HISTOGRAM_BINS = 40
# The learning curve's moving window, as a share of the stream.
_WINDOW = 0.1


def learning_curve(curves: Sequence[tuple[Curve, str]], unscored: int, figure: str) -> str:
    """The `figure`, accuracy or log loss, in a moving window. The first curve is drawn on top."""
    axes = _axes(6.4, 3.3)
    for curve, colour in reversed(curves):
        ends, sums, weights = (np.concatenate([[0.0], each]) for each in curve.points())
        starts = np.maximum(np.arange(1, len(ends)) - max(round(len(ends) * _WINDOW), 2), 0)
        means = (sums[1:] - sums[starts]) / (weights[1:] - weights[starts])
        width, marker = 2 if curve is curves[0][0] else 1.1, "o" if len(means) < 3 else ""
        axes.plot(unscored + ends[1:], means, color=colour, linewidth=width, marker=marker)
    axes.set(xlabel="events", ylabel=f"recent {figure}")
    axes.set_xlim(left=0)
    is_share, (low, high) = figure == "accuracy", axes.get_ylim()
    axes.set_ylim((max(low, -0.01), min(high, 1.01)) if is_share else (0, high))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(color="#eaeef2")
    return _svg(axes, axes.yaxis) if is_share else _svg(axes)


def reliability(rows: Floats, confidence: Floats, accuracy: Floats) -> str:
    axes = _axes(3.7, 3.3)
    axes.plot([0, 1], [0, 1], color=LIGHT_GREY, linestyle="--", linewidth=1)
    axes.plot(confidence, accuracy, color=COLOURS[0], linewidth=1)
    axes.scatter(confidence, accuracy, 8 + 160 * rows / rows.max(), COLOURS[0], clip_on=False)
    axes.set(xlabel="top probability", ylabel="how often it was right", xlim=(0, 1), ylim=(0, 1))
    return _svg(axes, axes.xaxis, axes.yaxis)


def precision_recall(histogram: Histogram, chosen: Threshold | None) -> str:
    axes = _axes(5.0, 3.3)
    _, precision, recall = histogram.curves()
    # Average precision is the area under these steps.
    rises = histogram.positives > 0
    edges = np.concatenate([[0.0], recall[rises]])
    axes.stairs(precision[rises], edges, baseline=None, color=COLOURS[0], linewidth=2)
    axes.axhline(precision[-1], color=LIGHT_GREY, linestyle="--", linewidth=1)
    if chosen:
        axes.plot(chosen.recall, chosen.precision, "o", color=COLOURS[5], clip_on=False)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(color="#eaeef2")
    return _svg(axes, axes.xaxis, axes.yaxis)


def log_reliability(histogram: Histogram, count: int) -> str:
    """By half decade of the posterior, with Wilson's 95% interval for a class of `count` events."""
    axes = _axes(5.0, 3.3)
    posteriors = np.maximum(histogram.lowest, FLOOR)
    _, bins = np.unique(np.minimum(np.floor(2 * np.log10(posteriors)), -1), return_inverse=True)
    sums = histogram.events, histogram.positives, histogram.events * posteriors
    events, came, expected = (np.bincount(bins, it) * count / sums[1].sum() for it in sums)
    middle, reach = came + 1.92, 1.96 * np.sqrt(came * (1 - came / events) + 0.96)
    said = expected / events
    low, high = (middle - reach) / (events + 3.84), (middle + reach) / (events + 3.84)
    least = min(said.min(), (came / events)[came > 0].min()) / 3
    axes.plot([least, 1], [least, 1], color=LIGHT_GREY, linestyle="--", linewidth=1)
    axes.vlines(said, np.maximum(low, least), high, color=COLOURS[0], linewidth=1, alpha=0.6)
    axes.plot(said[came > 0], (came / events)[came > 0], "o", color=COLOURS[0], clip_on=False)
    axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1))
    axes.set(xlabel="posterior", ylabel="how often the class came")
    axes.minorticks_off()
    axes.locator_params(numticks=5)
    return _svg(axes, axes.xaxis, axes.yaxis)


def densities(grid: Floats, curves: Floats, samples: Sequence[Floats]) -> str:
    """For each class, its fitted density on `grid` over a histogram of its weighted values."""
    axes = _axes(3.4, 1.9)
    edges = _edges(grid, np.hstack(samples)[0])
    tallest = 0.0
    for fitted, (values, weights), colour in zip(curves, samples, COLOURS, strict=False):
        heights = np.histogram(values, edges, weights=weights / weights.sum())[0] / np.diff(edges)
        axes.stairs(heights, edges, fill=True, color=colour, alpha=0.25, linewidth=0)
        axes.plot(grid, fitted, color=colour, linewidth=1.3)
        tallest = max(tallest, heights.max())
    # A density's spike on a repeated value would flatten everything else.
    top = axes.get_ylim()[1]
    axes.set(xlim=(grid[0], grid[-1]), ylim=(0, min(top, 1.5 * tallest or top)), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.spines["left"].set_visible(False)
    return _svg(axes)


def profile(classes: Sequence[Sequence[float]]) -> str:
    """Each class's shares of the 24 hours or of the 7 days. A class may have none."""
    axes = _axes(3.4, 1.3)
    for shares, colour in zip(classes, COLOURS, strict=False):
        if shares:
            axes.stairs(shares, baseline=None, color=colour, linewidth=1.3)
    if len(DAYS) in map(len, classes):
        axes.set_xticks(np.arange(len(DAYS)) + 0.5, [day[:3] for day in DAYS])
    else:
        axes.set_xticks(range(0, 25, 6), [f"{hour:02}:00" for hour in range(0, 25, 6)])
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5]))
    return _svg(axes, axes.yaxis)


def _edges(grid: Floats, values: Floats) -> Floats:
    """Whole numbers get bins of whole widths, or some bins would hold more of them than others."""
    width = (grid[-1] - grid[0]) / _HISTOGRAM_BINS
    if 0.1 < width < 100 and np.all(values == np.round(values)):
        return np.arange(np.floor(grid[0]) - 0.5, grid[-1] + np.ceil(width), np.ceil(width))
    return np.unique(np.linspace(grid[0], grid[-1], _HISTOGRAM_BINS + 1))


def _axes(width: float, height: float) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(LIGHT_GREY)
    axes.set_axisbelow(True)
    axes.tick_params(color=LIGHT_GREY, labelcolor=GREY, labelsize=9)
    return axes


def _svg(axes: Axes, *in_percent: Axis) -> str:
    for axis in in_percent:
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "streamnb"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue().encode()).decode()
