"""How much each feature moves a model's predictions.

A feature's weight does not say: a large weight on evidence that never varies moves nothing. So the
feature's share of the log-odds, as an explanation gives it, is taken over a sample of events. Its
contribution is how far that share lies from its own mean, on average.
"""

import numpy as np

from streamnb._jit import Floats
from streamnb.model.densities.fitted import Densities
from streamnb.model.scoring.exact import CERTAIN, Predictor

_FEWEST_EVENTS, _MOST_EVENTS, _MOST_SHARES = 8, 2048, 2**21
# In nats. Beyond this a class is ruled out, and one far value must not outweigh all the others.
_DECISIVE = 20.0


def contributions(predictor: Predictor) -> Floats:
    """In nats, by feature."""
    size = len(predictor.features) * len(predictor.classes)
    count = min(max(_MOST_SHARES // size, _FEWEST_EVENTS), _MOST_EVENTS)
    rows = _drawn(predictor.densities, count)
    _drop_unique_categories(rows, predictor.densities)

    shares, at = np.zeros((*rows.shape, len(predictor.classes))), np.nonzero(~np.isnan(rows))
    shares[at] = np.maximum(predictor.terms(at[1].copy(), rows[at]), -CERTAIN)
    ranking = np.argsort(-(np.nan_to_num(predictor.bias) + shares.sum(axis=1)), axis=1)[:, None, :2]
    shares = np.maximum(shares - shares.max(axis=2, keepdims=True), -_DECISIVE)
    present = ~np.isnan(rows) / len(rows)
    usual = np.einsum("rf,rfc->fc", present, shares) / np.maximum(present.sum(0), 1e-300)[:, None]
    # Between each event's two most probable classes.
    moves = np.ptp(np.take_along_axis(shares - usual, ranking, axis=2), axis=2)
    return np.asarray((present * moves).sum(axis=0))


def _drawn(densities: Densities, count: int) -> Floats:
    """Events as naive Bayes imagines them: a class, and then each feature by itself."""
    random, index = np.random.default_rng(0), densities.index
    edges = np.rint(count * np.cumsum([0, *densities.prior]) / densities.prior.sum()).astype(int)
    held = np.where(index >= 0, densities.normals["count"][index], 0.0)
    rows = np.full((count, len(index)), np.nan)
    for feature, label in zip(*np.nonzero(held * np.diff(edges)), strict=True):
        cell, events = index[feature, label], np.arange(edges[label], edges[label + 1])
        events = events[random.random(len(events)) * held[:, label].max() < held[feature, label]]
        (values, weights), normal = densities.sample.of(cell), densities.normals[cell]
        if weights.sum() > 0:
            rows[events, feature] = random.choice(values, len(events), p=weights / weights.sum())
        else:
            rows[events, feature] = random.normal(
                normal["mean"], normal["observed"] ** 0.5, len(events)
            )
    return rows


def _drop_unique_categories(rows: Floats, densities: Densities) -> None:
    """A category that came once, such as an id, tells its own event's class but no other's."""
    for feature in np.flatnonzero(densities.families.discrete).tolist():
        cells, grains = densities.cells_of(feature), densities.of(feature)[0].cells.grains
        if len(cells):
            codes, weights = zip(*map(densities.sample.of, cells.tolist()), strict=True)
            times = np.concatenate([*map(np.divide, weights, grains[cells])])
            distinct, places = np.unique(np.concatenate(codes), return_inverse=True)
            repeated = distinct[np.bincount(places, times) > 1.5]
            rows[~np.isin(rows[:, feature], repeated), feature] = np.nan
