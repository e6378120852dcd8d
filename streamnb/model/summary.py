"""What a model has learned, for people to read."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from streamnb._jit import Floats
from streamnb.model.densities.statistics import CHANNELS
from streamnb.model.options import Family, Options
from streamnb.model.scoring.exact import Predictor

MOST_CATEGORIES = 8


class ClassSummary(Struct, frozen=True):
    """One feature within one class. `count` is the weight that is still remembered."""

    count: float
    mean: float | None = None
    std: float | None = None
    # The most frequent categories, with their shares of `count`.
    categories: dict[str, float] | None = None


class FeatureSummary(Struct, frozen=True):
    name: str
    family: Family
    # How far each density is trusted, averaged over classes. Plain naive Bayes sums to 1.
    weights: dict[str, float]
    # Only the classes that have had a value.
    classes: dict[str, ClassSummary]
    # Where a plot shows nearly all of a numeric feature.
    range: tuple[float, float] | None


class Summary(Struct, frozen=True):
    options: Options
    events: int
    class_counts: dict[str, float]
    features: tuple[FeatureSummary, ...]


def describe(
    predictor: Predictor, feature: int, extent: tuple[float, float], spellings: Mapping[float, str]
) -> FeatureSummary:
    """`extent` is the lowest and highest value that the feature has had."""
    densities, (name, family, _) = predictor.densities, predictor.schema[feature]
    present = densities.index[feature] >= 0
    cells = densities.index[feature][present]
    labels = [label for label, has in zip(predictor.classes, present, strict=True) if has]
    normals = densities.normals[cells]
    own = np.average(predictor.weights.own[cells], axis=0, weights=normals["count"])
    trusted = (predictor.weights.shared[feature] + own).tolist()

    classes = {}
    if family == "categorical":
        for label, cell, count in zip(labels, cells, normals["count"].tolist(), strict=True):
            codes, weights = densities.support(cell)
            order = np.argsort(-weights, kind="stable")[:MOST_CATEGORIES]
            shares = {spellings.get(codes[i], "?"): float(weights[i] / count) for i in order}
            classes[label] = ClassSummary(count, categories=shares)
        return FeatureSummary(name, family, {"categorical": trusted[0]}, classes, None)

    deviations = np.sqrt(normals["observed"])
    for label, normal, deviation in zip(labels, normals, deviations.tolist(), strict=True):
        classes[label] = ClassSummary(float(normal["count"]), float(normal["mean"]), deviation)
    used = np.flatnonzero(densities.families.shares[feature])
    reach = 3.5 * np.sqrt(normals["variance"])
    low = max(float((normals["mean"] - reach).min()), extent[0])
    high = min(float((normals["mean"] + reach).max()), extent[1])
    margin = 0.1 * (high - low) or float(reach.max())
    by_channel = {CHANNELS[channel]: trusted[channel] for channel in used}
    return FeatureSummary(name, family, by_channel, classes, (low - margin, high + margin))


def density(predictor: Predictor, feature: int, grid: Floats) -> Floats:
    """p(x | c) by class and grid point. Under `auto` the three densities are averaged."""
    densities = predictor.densities
    grid = np.array(grid, np.float64).ravel()
    logs = densities.log_densities(np.full(len(grid), feature), grid)
    shares = densities.families.shares[feature]
    curves = np.tensordot(shares[shares > 0], np.exp(logs[shares > 0]), 1).T
    present = densities.index[feature] >= 0
    prior = densities.prior[present]
    curves[~present] = prior @ curves[present] / math.fsum(prior)
    return curves
