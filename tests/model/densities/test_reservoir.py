"""Sampling: seeded statistical tests, and VarOpt beside a slow twin."""

import numpy as np
import pytest
from scipy import stats

from streamnb.jit import loop
from streamnb.model.densities.reservoir import uniform
from streamnb.model.input.columns import Columns
from tests.model.samples import TEXTBOOK, engine_of

SIZE, LENGTH, SEEDS = 20, 200, 300


def support(values, weights=None, **options):
    events = Columns({"x": np.asarray(values, float)}, len(values))
    options = {"density": "kde", "reservoir": SIZE} | TEXTBOOK | options
    engine = engine_of(events, ["a"] * len(values), weights, **options)
    points, weights = engine.predictor(exact=True).densities.sample.of(0)
    return points, weights / weights.sum()


def inclusions(weights=None, **options):
    """How often each of the values 0, 1, ... is kept, and its mean share of the weight."""
    counts, shares = np.zeros(LENGTH), np.zeros(LENGTH)
    for seed in range(SEEDS):
        points, found = support(range(LENGTH), weights, seed=seed, **options)
        assert len(points) == SIZE
        counts[points.astype(int)] += 1
        shares[points.astype(int)] += found / SEEDS
    return counts, shares


def agree(counts, chances):
    variance = SEEDS * chances * (1 - chances)
    return stats.chi2.sf(((counts - SEEDS * chances) ** 2 / variance).sum(), len(counts)) > 0.001


def test_the_reservoir_is_uniform():
    counts, _ = inclusions()
    assert agree(counts, np.full(LENGTH, SIZE / LENGTH))
    assert abs(stats.pearsonr(counts, np.arange(LENGTH)).statistic) < 0.2


def test_a_value_is_kept_in_proportion_to_its_weight():
    weights = np.tile([1.0, 2.0, 5.0, 0.5], LENGTH // 4)
    counts, _ = inclusions(weights)
    assert agree(counts, SIZE * weights / weights.sum())
    assert not agree(counts, np.full(LENGTH, SIZE / LENGTH))


def test_forgetting_halves_a_values_chance_every_half_life():
    faded = 0.5 ** (np.arange(LENGTH)[::-1] / 50)
    counts, _ = inclusions(half_life=50)
    assert agree(counts, SIZE * faded / faded.sum())


def test_heavy_values_are_kept_with_their_own_weight():
    weights = np.where(np.arange(LENGTH) % 70 == 5, 100.0, 1.0)
    counts, shares = inclusions(weights)
    assert (counts[weights > 1] == SEEDS).all()
    np.testing.assert_allclose(shares[weights > 1], 100 / weights.sum())


def test_few_distinct_values_are_counted_exactly():
    values = np.random.default_rng(0).integers(SIZE, size=5000)
    points, shares = support(values)
    np.testing.assert_array_equal(points, np.arange(SIZE))
    np.testing.assert_allclose(shares, np.bincount(values) / 5000)


@pytest.mark.parametrize("seed", range(5))
def test_weights_after_sampling_are_those_of_a_slow_varopt(seed):
    """Which light points survive is chance, but the threshold and the heavy ones are not."""
    random = np.random.default_rng(seed)
    weights = random.pareto(0.8, LENGTH) + 0.01
    low, high = 0.0, weights.sum()
    for _ in range(200):
        threshold = (low + high) / 2
        kept = np.minimum(weights / threshold, 1).sum()
        low, high = (threshold, high) if kept > SIZE else (low, threshold)
    values = random.permutation(LENGTH)
    points, shares = support(values, weights)
    own = weights[np.argsort(values)][points.astype(int)]
    np.testing.assert_allclose(shares * weights.sum(), np.maximum(own, threshold))
    assert (np.diff(points) > 0).all()


@loop
def drawn(seed, event, draw):
    return uniform(seed, event, draw)


def test_draws_are_splitmix64_and_depend_on_the_events_number_alone():
    def twin(seed, place):
        bits = (seed * 0xD1342543DE82EF95 + place * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return ((bits ^ bits >> 31) >> 11) / 2**53

    expected = [[twin(7, 64 * event + draw) for draw in (1, 2)] for event in range(1000, 1010)]
    assert [[drawn(7, event, draw) for draw in (0, 1)] for event in range(1000, 1010)] == expected
