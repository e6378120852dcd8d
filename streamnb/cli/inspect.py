"""`streamnb inspect`: what a model has learned, class by class and feature by feature."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
import numpy as np

from streamnb.cli import flags, screen
from streamnb.model.options import Options
from streamnb.terminal import printable

if TYPE_CHECKING:
    from streamnb.model.engine import Engine
    from streamnb.model.summary import FeatureSummary, Summary

_LEVELS = " ▁▂▃▄▅▆▇█"
_PLOT_WIDTH = 32
# Each character averages this many points, so that a narrow peak is not stepped over.
_POINTS_PER_CHARACTER = 16
_MOST_CATEGORIES, _LONGEST_CATEGORY = 4, 24


@click.command()
@click.argument("model", type=flags.INPUT_FILE)
@flags.as_json
def inspect(model: Path, as_json: bool) -> None:
    """Show the counts, spread and density of a model's features, the most telling first."""
    from streamnb.evaluation import figures
    from streamnb.model.engine import Engine

    engine = Engine.load(model)
    summary = engine.summary()
    if as_json:
        screen.say_json(summary, indent=2)
        return
    _echo_overview(summary)
    if summary.interactions:
        click.echo()
        screen.say_table(figures.interactions(summary), right=(1,))
    for feature in sorted(summary.features, key=lambda each: -each.contribution):
        weight = f"weight {sum(feature.weights.values()):z.2f}"
        if len(feature.weights) > 1:
            weight += f" ({', '.join(f'{k} {v:z.2f}' for k, v in feature.weights.items())})"
        name = click.style(printable(feature.name), bold=True)
        click.echo(f"\n{name}: {feature.family}, contribution {feature.contribution:.2f}, {weight}")
        if feature.range:
            screen.say_table(_numeric(engine, feature, *feature.range), (1, 2, 3), "  ")
        else:
            screen.say_table(_categorical(feature), (1,), "  ")


def _echo_overview(summary: "Summary") -> None:
    defaults, counts = msgspec.structs.asdict(Options()), summary.class_counts
    options = msgspec.structs.asdict(summary.options)
    changed = [f"{name}={value}" for name, value in options.items() if value != defaults[name]]
    click.echo(
        f"{summary.events:,} events, {len(counts)} classes, {len(summary.features)} features"
    )
    click.echo(f"Options: {printable(', '.join(changed) or 'the defaults')}\n")
    total = sum(counts.values()) or 1
    rows = [[name, _count(count), f"{count / total:.1%}"] for name, count in counts.items()]
    screen.say_table([["class", "count", "share"], *rows], right=(1, 2))


def _numeric(
    engine: "Engine", feature: "FeatureSummary", low: float, high: float
) -> list[list[str]]:
    grid = np.linspace(low, high, _PLOT_WIDTH * _POINTS_PER_CHARACTER)
    curves = engine.density(feature.name, grid).reshape(len(engine.classes), _PLOT_WIDTH, -1).sum(2)
    peaks = curves.max(axis=1, keepdims=True)
    levels = np.rint(curves / np.where(peaks > 0, peaks, 1) * (len(_LEVELS) - 1)).astype(int)
    plots = dict(zip(engine.classes, levels.tolist(), strict=True))
    # Enough digits to tell the ends apart when they lie far from 0, as timestamps do.
    digits = 4 + int(np.log10(np.clip(max(-low, high) / (high - low or 1), 1, 1e6)))
    left, right = f"{low:.{digits}g} ", f" {high:.{digits}g}"
    rows = [["class", "count", "mean", "std", left + right.rjust(_PLOT_WIDTH - len(left), "─")]]
    for name, each in feature.classes.items():
        mean, plot = f"{each.mean:.{digits + 1}g}", "".join(_LEVELS[it] for it in plots[name])
        rows.append([name, _count(each.count), mean, f"{each.std:.4g}", plot])
    return rows


def _categorical(feature: "FeatureSummary") -> list[list[str]]:
    rows = [["class", "count", "commonest"]]
    for name, each in feature.classes.items():
        commonest = list((each.categories or {}).items())[:_MOST_CATEGORIES]
        shares = ", ".join(f"{_shortened(category)} {share:.0%}" for category, share in commonest)
        rows.append([name, _count(each.count), shares])
    return rows


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_CATEGORY else text[: _LONGEST_CATEGORY - 1] + "…"


def _count(weight: float) -> str:
    """Weights and forgetting make counts fractional."""
    return f"{weight:,.0f}" if weight >= 100 else f"{weight:.3g}"
